"""The layers of settings that lie below a session's own, and the configuration that they give."""

from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, replace

from turnkeep.core import config_file
from turnkeep.core.config import provider_of
from turnkeep.core.converter import Converter
from turnkeep.core.errors import ConfigError
from turnkeep.core.events import Emit
from turnkeep.core.registry import Active, Registry
from turnkeep.core.settings import Config, Layer
from turnkeep.util.jsonio import Json


@dataclass(frozen=True, slots=True, repr=False)
class Layers:
    registry: Registry
    of_file: Sequence[Layer] = ()
    of_agent: Sequence[Layer] = ()

    def below_a_session(self, preset: str | None = None) -> list[Layer]:
        files = config_file.layers(self.registry.schema, preset) if preset else self.of_file
        return [*files, *self.of_agent]

    def config(self, overrides: Json | None = None, *turns: Json) -> Config:
        """A resumed turn has two layers: what it began with, and what it is resumed with."""
        chosen = [overrides or {}, *turns]
        preset = next((each["preset"] for each in reversed(chosen) if each.get("preset")), None)
        above = [Layer("session", chosen[0]), *(Layer("turn", each) for each in turns)]
        return self.registry.resolve([*self.below_a_session(preset), *above])

    def above(self, config: Config, settings: Json) -> Config:
        """With a hook's settings laid over it."""
        below = [layer for layer in config.layers if layer.source != "local"]
        return self.registry.resolve([*below, Layer("hook", self.registry.schema.check(settings))])

    def converter(self, overrides: Json) -> Converter:
        """For reading. A turn's own is for the provider that its configuration names."""
        below = [*self.of_file, *self.of_agent]
        with suppress(ConfigError):  # History can be read even if its preset is gone.
            below = self.below_a_session(overrides.get("preset"))
        chosen = overrides.get("provider") or provider_of(below)
        return Converter(self.registry, self.registry.provider(chosen))

    async def connect(self, config: Config, emit: Emit | None = None) -> Config:
        """The configuration for a request, with the local model running if it is wanted."""
        if not config["local"]:
            return config
        from turnkeep.local.server import serve

        endpoint = await serve(config["model"], config["context_window"], emit)
        return self.registry.resolve([*config.layers, Layer("local", endpoint)])

    async def activate(self, config: Config, emit: Emit | None = None) -> Active:
        """Settle the endpoint, the model and the active extensions."""
        config = await self.connect(config, emit)
        model = await self.registry.provider(config["provider"]).get_model(config)
        active = self.registry.activate(config, model)
        for extension in active.extensions:
            await extension.load(config)
        return active

    def without(self, keys: set[str]) -> "Layers":
        """With these settings unset, and with them whatever was meant for a URL among them."""
        settings = self.registry.schema.settings
        layers = []
        url_is_gone: set[str] = set()
        for layer in (*self.of_file, *self.of_agent) if keys else ():
            url_is_gone |= {key for key in keys if layer.values.get(key) is not None}
            gone = keys | {key for key, each in settings.items() if each.bound_to in url_is_gone}
            if "provider" in url_is_gone:
                gone |= self.registry.schema.scoped
            kept = {key: value for key, value in layer.values.items() if key not in gone}
            layers.append(layer._replace(values=kept, unused=[*layer.unused, layer.values]))
        count = len(self.of_file)
        return replace(self, of_file=layers[:count], of_agent=layers[count:]) if keys else self
