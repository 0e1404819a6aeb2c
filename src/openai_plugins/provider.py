"""The provider: the plugin contract on one side, and the modules of this package on the other.

Every agent loads this module, so those that only a request needs are imported by its hooks.
"""

from collections.abc import Callable, Iterable, Mapping, Sequence
from importlib.util import find_spec
from typing import Any
from urllib.parse import urlsplit

from openai_plugins import convert, models
from openai_plugins.endpoint import Endpoint, is_official, sdk_loader, signer_of
from openai_plugins.settings import SETTINGS
from turnkeep.core import parts, prices, ui
from turnkeep.core.discovery import Discovery
from turnkeep.core.endpoints import complete_key, from_environment
from turnkeep.core.errors import ConfigError, ProviderError
from turnkeep.core.events import Emit, ReasoningEvent, TextEvent
from turnkeep.core.messages import Draft, Native
from turnkeep.core.plugins import Extension, Model, Provider, RequestState
from turnkeep.core.settings import Config
from turnkeep.core.usage import Usage
from turnkeep.util.jsonio import Json

_LISTING_SECONDS = 60.0


class OpenAIProvider(Provider):
    name = "openai"
    settings = SETTINGS
    tags = frozenset({"openai", "streaming", "tools", "tool_calls", "reasoning", "usage"})

    def __init__(self) -> None:
        self._discovery = Discovery("openai-models", sdk_loader, models.fetch)

    # Configuration

    def environment(self, variables: Mapping[str, str]) -> Json:
        return from_environment(variables, "OPENAI")

    def complete_config(self, config: Config) -> None:
        if config["local"]:
            raise ConfigError("local runs on the provider anthropic. Leave out provider.")
        url = config["base_url"].removesuffix("/responses")
        config["base_url"] = url if urlsplit(url).path else f"{url}/v1"
        complete_key(config)
        if is_official(url):
            config["model"] = config["model"] or models.DEFAULT_MODEL

    def check_ready(self, config: Config) -> None:
        if not find_spec("openai"):
            raise ConfigError('The provider openai needs its SDK: pip install ".[openai]"')
        if not config["api_key"] and (variable := config["api_key_env"]):
            raise ConfigError(f"api_key_env names {variable}, which is not set. Export it.")
        if not config["api_key"] and is_official(config["base_url"]):
            raise ConfigError("There is no API key for api.openai.com: export OPENAI_API_KEY=...")

    def get_tags(self, config: Config, model: Model) -> Iterable[str]:
        return self.tags | {*model.get("tags", ())}

    def origin(self, config: Config) -> Json:
        return {"signer": signer_of(config), "model": config["model"]}

    # Models

    async def get_models(self, config: Config) -> list[Model]:
        try:
            self.check_ready(config)
        except ConfigError:
            return []
        return await self._discovery.for_display(Endpoint.of(config))

    async def get_model(self, config: Config) -> Model:
        if models.is_openais(wanted := config["model"] or ""):
            return self.select_model(config, [await models.describe_openais(wanted)])
        self.check_ready(config)
        listed = await self._discovery.before_a_prompt(
            Endpoint.of(config), _LISTING_SECONDS, wanted
        )
        if not wanted and len(listed) != 1:
            names = ", ".join(model["id"] for model in listed[:20]) or "none"
            raise ConfigError(
                f"Choose a model, with --model or model=. {config['base_url']} lists {names}."
            )
        return self.select_model(config, listed)

    def select_model(self, config: Config, listed: list[Model]) -> Model:
        wanted = config["model"] or (listed[0]["id"] if len(listed) == 1 else "")
        window = next((each["max_input_tokens"] for each in listed if each["id"] == wanted), None)
        model = models.describe(wanted, config["context_window"] or window)
        return model | {"on_ollama": any(each.get("on_ollama") for each in listed)}

    def get_ui_elements(self, config: Config, model: Model, models: list[Model]) -> list[Json]:
        reasons = "reasoning_controls" in model["tags"] or not model["tags"]
        shown = [
            s for s in self.settings if s.key != "model" and (reasons or "reason" not in s.key)
        ]
        return [ui.model_dropdown(model, models), *ui.elements(shown)]

    # Conversion

    def is_content(self, value: Any) -> bool:
        return parts.is_content(value, convert.PARTS)

    def cut_content(self, blocks: list[Native], cut: Callable[[str], str]) -> None:
        parts.cut_texts(blocks, cut)

    def to_native(self, message: Draft) -> Native:
        return convert.to_native(message)

    def from_native(self, native: Native) -> Draft:
        return convert.from_native(native)

    def replay(self, reply: Native) -> list[TextEvent | ReasoningEvent]:
        items = [(at, i) for at, i in enumerate(reply["content"]) if i["type"] in convert.SHOWN]
        return [convert.SHOWN[item["type"]](convert.text_of(item), at) for at, item in items]

    def read_asset(self, native: Native, wanted: str) -> bytes | None:
        return parts.read_asset(convert.media_in(native), wanted)

    def split_native(self, native: Native) -> list[Native]:
        return convert.split_native(native)

    # Requests

    def can_enforce(self, schema: Json, tags: frozenset[str]) -> bool:
        from openai_plugins import schemas

        return "structured_outputs" in tags and schemas.enforceable(schema) is not None

    def prepare(self, state: RequestState) -> None:
        from openai_plugins import request, usage

        config = state["config"]
        if config["max_cost"] is not None and usage.rates_of(state, 0) is None:
            raise prices.unknown_price(state["model"]["id"])
        state["request"]["payload"] = request.payload_of(state)
        state["request"]["url"] = f"{config['base_url']}/responses"
        state["request"]["timeout"] = config["timeout"]

    async def send(
        self, state: RequestState, extensions: Sequence[Extension], emit: Emit | None
    ) -> None:
        from openai_plugins import sending

        await sending.send(state, extensions, emit)

    def account(self, state: RequestState, estimate: Usage) -> Usage:
        from openai_plugins import usage

        return usage.account(state, estimate)

    def recover(self, state: RequestState, error: ProviderError) -> Json | None:
        from openai_plugins import recovery

        return recovery.amendment_for(state, error)

    async def warm_up(self) -> None:
        if find_spec("openai"):
            await sdk_loader.load()

    async def aclose(self) -> None:
        await sdk_loader.close_idle()
