"""How a request is served: its speed, its tier, and who takes over if the model declines it.

These settings are wishes. Where one cannot be met, the request goes without it, and says so.
"""

import re
from collections.abc import Iterable
from typing import Any, Literal

from anthropic_plugins.endpoints.models import look_up
from anthropic_plugins.endpoints.profiles import capabilities_of, profile_of
from anthropic_plugins.request.build import outgoing_of
from anthropic_plugins.request.options import want_beta
from turnkeep.core import ui
from turnkeep.core.errors import ProviderError
from turnkeep.core.events import Event, NoticeEvent
from turnkeep.core.messages import Draft, Native
from turnkeep.core.plugins import Extension, Model, RequestState
from turnkeep.core.settings import Config, Name, Setting
from turnkeep.util.jsonio import Json, clean_text
from turnkeep.util.text import one_line

_TABLE = "extensions/tiers.toml"
_FALLBACK_BETA = "server-side-fallback-2026-07-01"
_NO_CAPACITY = ("rate_limit", "overloaded")
_ABOUT_SPEED = re.compile(r"\bspeed\b|\bfast[ -]mode\b", re.IGNORECASE)
_STANDARD_SPEED: Json = {
    "type": "standard_speed",
    "notice": "Fast mode was refused, so the rest of this turn runs at standard speed.",
    "lasting": False,
}
_TAG_OF_SETTING = {
    "speed": "fast_mode",
    "service_tier": "service_tiers",
    "fallbacks": "fallback_models",
}
_MAX_DETAIL_CHARS = 1000
_ASKS_NOTHING = (None, "standard", "auto", "off")


def _check_fallbacks(given: str | list[str | Json]) -> str | list[str | Json]:
    for each in given if isinstance(given, list) else ():
        if isinstance(each, dict) and not isinstance(each.get("model"), str):
            raise ValueError("each mapping needs a model")
    return given or "off"


class AnthropicTiersExtension(Extension):
    name = "anthropic_tiers"
    required_tags = frozenset({"anthropic"})
    events = frozenset({"message_start", "content_block_start", "message_delta"})
    settings = (
        Setting(
            "speed",
            Literal["standard", "fast"],
            "`fast` writes sooner at a higher price, while there is capacity for it.",
            "standard",
            label="Speed",
            icon="zap",
            operational=True,
        ),
        Setting(
            "service_tier",
            Literal["auto", "standard_only"],
            "`standard_only` leaves your priority capacity unused.",
            "auto",
            label="Service tier",
            operational=True,
        ),
        Setting(
            "fallbacks",
            Name | list[Name | dict[str, Any]],
            "Who answers if the model declines: `off`, `default`, or models to try in order.",
            "off",
            label="Fallback models",
            normalize=_check_fallbacks,
        ),
    )

    def get_models(self, config: Config, models: list[Model]) -> list[Model]:
        if "service_tiers" not in profile_of(config).capabilities:
            return models
        return [
            each | {"tags": sorted({*each["tags"], *look_up(_TABLE, each["id"]).get("tags", ())})}
            for each in models
        ]

    def get_ui_elements(self, config: Config, model: Model, models: list[Model]) -> list[Json]:
        flags = capabilities_of(config, model)
        choices = {"type": "select", "options": ui.options(("off", "default"))}
        return [
            ui.element(setting, **({} if setting.choices else choices))
            for setting in self.settings
            if flags.get(_TAG_OF_SETTING[setting.key]) or config[setting.key] not in _ASKS_NOTHING
        ]

    def prepare(self, state: RequestState) -> None:
        request = state["request"]
        if _is_granted(state, "speed") and _STANDARD_SPEED not in state["amendments"]:
            request["payload"]["speed"] = "fast"
            state["features"].setdefault("recoverable", []).extend(_NO_CAPACITY)
            if beta := look_up(_TABLE, state["model"]["id"]).get("fast_beta"):
                want_beta(request, beta)
        if _is_granted(state, "service_tier"):
            request["payload"]["service_tier"] = state["config"]["service_tier"]
        if _is_granted(state, "fallbacks"):
            request["payload"]["fallbacks"] = _fallback_chain(state["config"]["fallbacks"])
        is_sent = "fallback" in outgoing_of(state).block_types
        holds_block = is_sent and "service_tiers" in state["capabilities"]
        if holds_block or "fallbacks" in request["payload"]:
            want_beta(request, _FALLBACK_BETA)

    def recover(self, state: RequestState, error: ProviderError) -> Json | None:
        if state["request"]["payload"].get("speed") != "fast":
            return None
        if error.category in _NO_CAPACITY:
            return _STANDARD_SPEED
        is_about_speed = error.status in (400, 403) and _ABOUT_SPEED.search(str(error))
        return _STANDARD_SPEED if is_about_speed else None

    def on_event(self, state: RequestState, event: Native) -> Iterable[Event]:
        match event:
            case {"content_block": {"type": "fallback"} as block}:
                switch = _switch(block)
                words = f"{switch['from']} declined{_why(switch)}, so {switch['to']} takes over."
                return (NoticeEvent("fallback", one_line(words, 300), switch),)
            case {"message": {"stop_reason": "refusal"} as end} | {
                "delta": {"stop_reason": "refusal"} as end
            }:
                refusal = _refusal(end.get("stop_details"))
                return (NoticeEvent("refusal", _refusal_words(refusal), refusal),)
        return ()

    def from_native(self, native: Native, message: Draft) -> None:
        if native["role"] != "assistant":
            return
        meta, shown = native["_metadata"], message["metadata"]
        usage = meta.get("raw_usage") or {}
        shown |= {key: usage[key] for key in ("speed", "service_tier") if key in usage}
        if meta.get("stop_reason") == "refusal":
            shown["refusal"] = _refusal(meta.get("response", {}).get("stop_details"))
        if switches := [_switch(b) for b in native["content"] if b["type"] == "fallback"]:
            shown["fallbacks"] = switches


def _is_granted(state: RequestState, key: str) -> bool:
    if state["config"][key] in _ASKS_NOTHING:
        return False
    if _TAG_OF_SETTING[key] not in state["capabilities"]:
        words = f"{state['model']['id']} does not take the {key} setting here, so it is left out."
        state["notices"].append(NoticeEvent("setting", words, {"key": key}))
        return False
    return True


def _fallback_chain(given: str | list[str | Json]) -> str | list[Json]:
    if given == "default":
        return "default"
    models = [given] if isinstance(given, str) else given
    return [{"model": each} if isinstance(each, str) else each for each in models]


def _text_in(holder: Any, key: str) -> str | None:
    value = holder.get(key) if isinstance(holder, dict) else None
    return clean_text(value[:_MAX_DETAIL_CHARS]) if isinstance(value, str) else None


def _switch(block: Native) -> Json:
    return {
        "from": _text_in(block.get("from"), "model"),
        "to": _text_in(block.get("to"), "model"),
        "category": _text_in(block.get("trigger"), "category"),
    }


def _refusal(details: Any) -> Json:
    return {key: _text_in(details, key) for key in ("category", "explanation", "recommended_model")}


def _why(details: Json) -> str:
    return f" ({details['category']})" if details["category"] else ""


def _refusal_words(refusal: Json) -> str:
    other = refusal["recommended_model"]
    parts = f"Refused{_why(refusal)}.", refusal["explanation"], other and f"Try {other}."
    return one_line(" ".join(filter(None, parts)), 600)
