"""The provider: the plugin contract on one side, and the modules of this package on the other."""

import re
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any
from urllib.parse import urlsplit

from anthropic_plugins.api import counting
from anthropic_plugins.api.discovery import fetch_models
from anthropic_plugins.content import convert
from anthropic_plugins.endpoints import clouds
from anthropic_plugins.endpoints.endpoint import Endpoint
from anthropic_plugins.endpoints.models import describe, with_table
from anthropic_plugins.endpoints.profiles import capabilities_of, profile_of, recognize
from anthropic_plugins.request import build, recovery
from anthropic_plugins.request.schemas import check_room_for_output
from anthropic_plugins.request.sending import Sender, origin
from anthropic_plugins.request.system_cuts import SystemCuts
from anthropic_plugins.settings import SETTINGS
from anthropic_plugins.transport import sdk_loader
from turnkeep.core import ui
from turnkeep.core.discovery import Discovery
from turnkeep.core.endpoints import complete_key, from_environment
from turnkeep.core.errors import ConfigError, ProviderError
from turnkeep.core.events import Emit, ReasoningEvent, TextEvent
from turnkeep.core.messages import Draft, Native
from turnkeep.core.parts import cut_texts, is_content
from turnkeep.core.plugins import Extension, Model, Provider, RequestState
from turnkeep.core.services import BatchService, FileService
from turnkeep.core.settings import Config
from turnkeep.util.jsonio import Json

_ROUTE = re.compile(r"(?<!/)/v1(/messages)?$")
_OWN_HEADERS = {"anthropic-beta": "betas", "anthropic-version": "anthropic_version"}
_NO_KEY = """There is no API key for {host}. There are three ways on:
  a key:      {how}
  a server:   --base-url http://localhost:11434 --model NAME   (Ollama, or any compatible one)
  no set-up:  --local   (downloads a small model of 700 MB, and runs it on this machine)"""


class AnthropicProvider(Provider):
    name = "anthropic"
    settings = SETTINGS
    applies_removals = True
    tags = frozenset({"anthropic", "streaming", "tools", "reasoning", "usage"})

    def __init__(self) -> None:
        self._discovery = Discovery("models", sdk_loader, fetch_models)
        self._sender = Sender()
        self._system_cuts = SystemCuts()

    # Configuration

    def environment(self, variables: Mapping[str, str]) -> Json:
        return from_environment(variables, "ANTHROPIC")

    def complete_config(self, config: Config) -> None:
        config["base_url"] = _ROUTE.sub("", config["base_url"])  # The SDK adds it.
        for name in config["headers"] or ():
            if setting := _OWN_HEADERS.get(name.lower()):
                raise ConfigError(
                    f"Bad value for headers: the provider sets {name}. Use {setting}."
                )
        if config["local"]:
            config["profile"] = "llama-server"
        profile = profile_of(config)
        if profile.cloud:
            clouds.complete(config, profile)
        elif config.sources["base_url"] == "default" and not (
            profile.serves_claude or config["local"]
        ):
            # Otherwise another service's key would go to the official host.
            usual = f" It is usually {profile.base_url}." if profile.base_url else ""
            raise ConfigError(f"The profile {profile.name} needs a base_url.{usual}")
        complete_key(config)
        if not config["model"] and not config["local"]:
            config["model"] = profile.default_model or None

    def check_ready(self, config: Config) -> None:
        profile = profile_of(config)
        needs_key = config["auth_mode"] == "api" and not (config["api_key"] or config["local"])
        if needs_key and (variable := config["api_key_env"]):
            raise ConfigError(f"api_key_env names {variable}, which is not set. Export it.")
        if profile.cloud:
            clouds.check(config, profile)
        elif needs_key and profile.is_at(config["base_url"]):
            host = urlsplit(config["base_url"]).hostname
            how = (
                "export ANTHROPIC_API_KEY=..."
                if profile.serves_claude
                else "--set api_key_env=VARIABLE"
            )
            raise ConfigError(_NO_KEY.format(host=host, how=how))

    def get_tags(self, config: Config, model: Model) -> Iterable[str]:
        return self.tags | {tag for tag, is_on in capabilities_of(config, model).items() if is_on}

    def origin(self, config: Config) -> Json:
        return origin(config)

    # Models

    async def get_models(self, config: Config) -> list[Model]:
        profile = profile_of(config)
        endpoint = Endpoint.of(config)
        lacks_key = not (endpoint.key or endpoint.login) and profile.is_at(endpoint.base_url)
        if lacks_key or not profile.lists_models:
            return []
        return [with_table(each, profile) for each in await self._discovery.for_display(endpoint)]

    async def get_model(self, config: Config) -> Model:
        profile = profile_of(config)
        if not profile.lists_models:
            if not config["model"]:
                raise ConfigError(f"Give the model's id on {profile.name}, with --model or model=.")
            return self.select_model(config, [])
        models = await self._discovery.before_a_prompt(
            Endpoint.of(config), profile.discovery_seconds, config["model"]
        )
        if not config["model"] and len(models) != 1:
            listed = ", ".join(model["id"] for model in models[:20]) or "none"
            raise ConfigError(
                f"Choose a model, with --model or model=. {config['base_url']} lists {listed}."
            )
        return self.select_model(config, models)

    def select_model(self, config: Config, models: list[Model]) -> Model:
        recognize(config, models)
        profile = profile_of(config)
        wanted = config["model"] or (models[0]["id"] if len(models) == 1 else "")
        names = wanted, f"{wanted}:{profile.default_tag}"
        model = next((each for each in models if each["id"] in names), None)
        if model is None and profile.takes_any_model_name and len(models) == 1:
            model = models[0] | {"served_by": models[0]["id"]}
        model = with_table((model or describe({"id": wanted})) | {"id": wanted}, profile)
        return model | {"max_input_tokens": config["context_window"] or model["max_input_tokens"]}

    def get_ui_elements(self, config: Config, model: Model, models: list[Model]) -> list[Json]:
        others = ui.elements(setting for setting in self.settings if setting.key != "model")
        return [ui.model_dropdown(model, models), *others]

    # Conversion

    def is_content(self, value: Any) -> bool:
        return is_content(value, convert.RESULT_BLOCKS)

    def cut_content(self, blocks: list[Native], cut: Callable[[str], str]) -> None:
        cut_texts(blocks, cut)

    def to_native(self, message: Draft) -> Native:
        return convert.to_native(message)

    def from_native(self, native: Native) -> Draft:
        return convert.from_native(native)

    def replay(self, reply: Native) -> list[TextEvent | ReasoningEvent]:
        kinds = {"text": TextEvent, "thinking": ReasoningEvent}
        blocks = [(at, b) for at, b in enumerate(reply["content"]) if b["type"] in kinds]
        return [kinds[b["type"]](b.get(b["type"]) or "", at) for at, b in blocks]  # type: ignore[misc]

    def can_end_with(self, reply: Native) -> bool:
        return super().can_end_with(reply) and not reply["_metadata"].get("open_server_calls")

    def split_native(self, native: Native) -> list[Native]:
        return convert.split_native(native)

    # Requests

    def amend(self, state: RequestState) -> Iterable[Json]:
        return build.amendments(state)

    def prepare(self, state: RequestState) -> None:
        build.start(state, self._system_cuts)

    def recover(self, state: RequestState, error: ProviderError) -> Json | None:
        return recovery.amendment_for(
            state, error, build.outgoing_of(state), build.target_of(state)
        )

    async def send(
        self, state: RequestState, extensions: Sequence[Extension], emit: Emit | None
    ) -> None:
        if state["features"].get("output_schema"):
            check_room_for_output(state["request"]["payload"])
        await self._sender.send(state, extensions, emit)

    async def count_tokens(self, state: RequestState) -> int | None:
        return await counting.count_tokens(state)

    def files(self, config: Config) -> FileService:
        from anthropic_plugins.api.files import Files

        self._require(config, "files")
        return Files(config)

    def batches(self, config: Config) -> BatchService:
        from anthropic_plugins.api.batches import Batches

        self._require(config, "batches")
        return Batches(config)

    def checks(self) -> Any:
        from anthropic_plugins.doctor import CHECKS

        return CHECKS

    async def warm_up(self) -> None:
        await sdk_loader.load()

    async def aclose(self) -> None:
        await sdk_loader.close_idle()

    def _require(self, config: Config, capability: str) -> None:
        if not capabilities_of(config, {}).get(capability):
            raise ConfigError(
                f"The profile {profile_of(config).name} has no {capability}. If this endpoint "
                f'has, set capabilities to {{"{capability}": true}}.'
            )
        self.check_ready(config)
