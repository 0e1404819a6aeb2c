"""Thinking: what a model offers, what a request asks for, and what readers see of the result."""

from collections.abc import Iterable
from typing import Annotated, Any, Literal

import msgspec

from anthropic_plugins.content.blocks import THINKING_TYPES
from anthropic_plugins.endpoints.models import look_up
from anthropic_plugins.endpoints.profiles import Profile, profile_of
from turnkeep.core import ui
from turnkeep.core.errors import ConfigError
from turnkeep.core.events import Event, NoticeEvent, ReasoningEvent
from turnkeep.core.messages import Draft, Native
from turnkeep.core.parts import as_blocks
from turnkeep.core.plugins import Extension, Model, RequestState
from turnkeep.core.request import is_forced
from turnkeep.core.settings import Config, Name, Setting
from turnkeep.util.jsonio import Json, clean_text

# Each mode, with the `thinking.type` values that can stand for it, the better first.
MODES = {
    "disabled": ("disabled", "between_tools"),
    "manual": ("enabled",),
    "adaptive": ("adaptive",),
}
_EFFORT_ORDER = ("minimal", "low", "medium", "high", "xhigh", "max")
_TABLE = "extensions/reasoning_models.toml"
_MIN_BUDGET = 1024
_USUAL_BUDGET = 16_000
_INTERLEAVING_BETA = "interleaved-thinking-2025-05-14"
_DISPLAY_BETAS = {
    "updates": "thinking-display-updates-2026-08-18",
    "titles": "thinking-display-titles-2026-12-01",
}

MODE = Setting(
    "anthropic_reasoning_mode",
    Literal["disabled", "manual", "adaptive"],
    "Whether the model thinks: not at all, within a budget, or as it sees fit.",
    label="Thinking",
    icon="brain",
)
EFFORT = Setting(
    "anthropic_reasoning_effort",
    Name,
    "How hard the model works: one of its own levels.",
    label="Effort",
    icon="sliders",
    normalize=lambda level: level.strip().lower(),
)
BUDGET = Setting(
    "anthropic_reasoning_budget_tokens",
    Annotated[int, msgspec.Meta(ge=_MIN_BUDGET)],
    "The most tokens of thinking. It implies the manual mode.",
    label="Thinking budget",
    icon="brain",
)
DISPLAY = Setting(
    "anthropic_reasoning_display",
    Literal["summarized", "omitted", "updates", "titles"],
    "How much of its thinking the model shows. By default, a summary.",
    label="Thinking display",
    icon="eye",
)


class Support(msgspec.Struct, frozen=True, forbid_unknown_fields=True):
    """With nothing known, nothing is offered."""

    thinking_types: list[str] = []
    effort_levels: list[str] = []
    efforts_when_off: list[str] | None = None  # If fewer are allowed with thinking off.
    thinks_by_default: bool = False
    hides_thinking: bool = False  # Its thinking blocks are empty unless a summary is asked for.
    interleaving_beta: bool = False  # With a budget, it thinks between tools only under a beta.
    context_management: list[str] = []
    via: Literal["thinking", "chat_template_kwargs"] = "thinking"

    @property
    def modes(self) -> list[str]:
        return [mode for mode in MODES if self.thinking_type(mode)]

    def thinking_type(self, mode: str) -> str | None:
        return next((kind for kind in MODES[mode] if kind in self.thinking_types), None)


def declared(given: Json) -> Json:
    """Support as a user or a profile writes it, where `modes` and `efforts` are short forms."""
    fields = dict(given)
    if (modes := fields.pop("modes", None)) is not None:
        if not isinstance(modes, list):
            raise ValueError("modes takes a list")
        fields["thinking_types"] = [MODES.get(str(mode), (mode,))[0] for mode in modes]
    if "efforts" in fields:
        fields["effort_levels"] = fields.pop("efforts")
    msgspec.convert(fields, Support)
    return fields


def _support_of(config: Config, model: Model) -> Support:
    """Config beats discovery, and discovery beats the tables."""
    profile = profile_of(config)
    table = look_up(_TABLE, model["id"]) if profile.serves_claude else {}
    discovered = _discovered(model)
    inferred = {"hides_thinking": profile.serves_claude}
    if not table and (types := discovered.get("thinking_types")):
        inferred["thinks_by_default"] = "adaptive" in types and "disabled" not in types
    configured = config["anthropic_reasoning_capabilities"] or {}
    return msgspec.convert(
        inferred | _of_profile(profile) | table | discovered | configured, Support
    )


def _of_profile(profile: Profile) -> Json:
    try:
        return declared(profile.reasoning)
    except ValueError as error:
        raise ConfigError(
            f"Bad value for reasoning in the profile {profile.name}: {error}."
        ) from None


def _discovered(model: Model) -> Json:
    def supported(prefix: str) -> list[str]:
        return [tag.removeprefix(prefix) for tag in model["tags"] if tag.startswith(prefix)]

    def rank(level: str) -> int:
        return _EFFORT_ORDER.index(level) if level in _EFFORT_ORDER else len(_EFFORT_ORDER)

    known = {*model["tags"], *model["lacks"]}
    mentioned = {tag.partition(".")[0] for tag in known}
    found: Json = {}
    if "context_management" in mentioned:
        found["context_management"] = supported("context_management.")
    if "thinking" in mentioned:
        types = supported("thinking.types.")
        # Descriptors that predate the `disabled` entry leave it out, though a budget is optional.
        if "enabled" in types and "thinking.types.disabled" not in known:
            types.append("disabled")
        found["thinking_types"] = types
    if "effort" in mentioned:
        found["effort_levels"] = sorted(supported("effort."), key=rank)
    return found


CAPABILITIES = Setting(
    "anthropic_reasoning_capabilities",
    dict[str, Any],
    'What the model offers, such as {"modes": ["adaptive"], "efforts": ["low", "high"]}.',
    normalize=declared,
)


class AnthropicReasoningControlsExtension(Extension):
    name = "anthropic_reasoning_controls"
    settings = (MODE, EFFORT, BUDGET, DISPLAY, CAPABILITIES)
    required_tags = frozenset({"anthropic", "reasoning_controls"})

    def get_models(self, config: Config, models: list[Model]) -> list[Model]:
        described = []
        for model in models:
            support = _support_of(config, model)
            controls = {"modes": support.modes, **msgspec.to_builtins(support)}
            offers = ["reasoning_controls"] if controls["modes"] or support.effort_levels else []
            tags = sorted({*model["tags"], *offers})
            described.append(model | {"anthropic_reasoning_controls": controls, "tags": tags})
        return described

    def get_ui_elements(self, config: Config, model: Model, models: list[Model]) -> list[Json]:
        support, drawn = _support_of(config, model), []
        if levels := support.effort_levels:
            chosen = config[EFFORT.key] if config[EFFORT.key] in levels else None
            choices = {"options": ui.options(levels), "placeholder": "Default effort"}
            effort = ui.element(EFFORT, type="select", value=chosen, **choices)
            drawn.append(ui.composer_dropdown(effort, show_icon=False))
        if support.modes:
            chosen = config[MODE.key] if config[MODE.key] in support.modes else None
            drawn.append(ui.element(MODE, options=ui.options(support.modes), value=chosen))
        if "manual" in support.modes:
            drawn.append(ui.element(BUDGET))
        if support.modes and support.via == "thinking":
            drawn.append(ui.element(DISPLAY))
        return drawn

    def prepare(self, state: RequestState) -> None:
        controls = state["model"]["anthropic_reasoning_controls"]
        support = Support(*map(controls.get, Support.__struct_fields__))
        if state["features"].get("internal"):  # A summary's few tokens must not go on thinking.
            mode, effort = "disabled" if "disabled" in support.modes else None, None
        else:
            mode = _mode(state, support)
            effort = _effort(state, support, mode)
        payload = state["request"]["payload"]
        if support.via == "chat_template_kwargs":
            chosen = {"enable_thinking": mode and mode != "disabled", "reasoning_effort": effort}
            if given := {name: value for name, value in chosen.items() if value is not None}:
                payload["chat_template_kwargs"] = given
            return
        if effort:
            payload.setdefault("output_config", {})["effort"] = effort
        if thinking := _thinking(state, support, mode):
            payload["thinking"] = thinking


def _mode(state: RequestState, support: Support) -> str | None:
    config = state["config"]
    if config[MODE.key] or not config[BUDGET.key]:
        return _offered(state, MODE, support.modes, "the thinking mode")
    if "manual" in support.modes:
        return "manual"
    _object(state, BUDGET, f"takes no thinking budget (modes offered: {_listed(support.modes)}).")
    return None


def _effort(state: RequestState, support: Support, mode: str | None) -> str | None:
    if mode == "disabled" and support.efforts_when_off is not None:
        return _offered(state, EFFORT, support.efforts_when_off, "effort", " with thinking off")
    return _offered(state, EFFORT, support.effort_levels, "effort")


def _offered(
    state: RequestState, setting: Setting, offered: list[str], what: str, when: str = ""
) -> str | None:
    value: str | None = state["config"][setting.key]
    if value is None or value in offered:
        return value
    _object(state, setting, f"does not offer {what} {value!r}{when} (offered: {_listed(offered)}).")
    return None


def _listed(offered: list[str]) -> str:
    return ", ".join(offered) or "none"


def _object(state: RequestState, setting: Setting, problem: str) -> None:
    """A value that was stored for another model gives way. One that is asked for now is refused."""
    sources, problem = state["config"].sources, f"{state['model']['id']} {problem}"
    source = sources[setting.key]
    if source in ("session", "config.toml") or (sources["model"] == "session" and source != "turn"):
        state["notices"].append(NoticeEvent("setting", f"{problem} Its default is used."))
    else:
        raise ConfigError(f"{problem} Change {setting.key}, or declare it in {CAPABILITIES.key}.")


def _thinking(state: RequestState, support: Support, mode: str | None) -> Json | None:
    request = state["request"]
    display = state["config"][DISPLAY.key] or ("summarized" if support.hides_thinking else None)
    if mode is None and display and support.thinks_by_default and "adaptive" in support.modes:
        mode = "adaptive"  # What it does anyway; the display cannot be set without saying so.
    if mode is None:
        return None
    thinking: Json = {"type": support.thinking_type(mode)}
    if mode == "disabled":
        return thinking
    if mode == "manual":
        thinking["budget_tokens"] = _budget(state, support)
        request["betas"] += [_INTERLEAVING_BETA] if support.interleaving_beta else []
    if display:
        thinking["display"] = display
        request["betas"] += [_DISPLAY_BETAS[display]] if display in _DISPLAY_BETAS else []
    return thinking


def _budget(state: RequestState, support: Support) -> int:
    if is_forced(state["tool_choice"]):
        raise ConfigError(
            "A tool cannot be forced with a thinking budget. Change tool_choice or the mode."
        )
    limit = state["request"]["payload"]["max_tokens"]
    budget: int = state["config"][BUDGET.key] or max(_MIN_BUDGET, min(_USUAL_BUDGET, limit // 2))
    # Between tools, the budget is for the whole turn, and may pass the limit of one reply.
    spans_replies = support.interleaving_beta and state["features"]["setup"]["tools"]
    if budget >= limit and not spans_replies:
        raise ConfigError(
            f"A thinking budget of {budget:,} leaves no room for an answer in max_tokens of "
            f"{limit:,}. Lower {BUDGET.key}, or raise max_tokens."
        )
    return budget


class AnthropicReasoningExtension(Extension):
    name = "anthropic_reasoning"
    required_tags = frozenset({"anthropic", "reasoning"})
    events = frozenset({"content_block_start", "thinking_delta"})

    def on_event(self, state: RequestState, event: Native) -> Iterable[Event]:
        if event["type"] == "content_block_delta":
            text = event["delta"]["thinking"]
        else:
            block = event["content_block"]
            text = block["type"] == "thinking" and clean_text(block.get("thinking") or "")
        return (ReasoningEvent(text, event["index"]),) if text else ()

    def from_native(self, native: Native, message: Draft) -> None:
        blocks = [b for b in as_blocks(native["content"]) if b["type"] in THINKING_TYPES]
        if not blocks:
            return
        message["metadata"]["reasoning"] = "\n\n".join(
            b["thinking"] for b in blocks if b["type"] == "thinking" and b.get("thinking")
        )
        message["metadata"]["reasoning_details"] = [
            {"redacted": b["type"] == "redacted_thinking", "signed": bool(b.get("signature"))}
            for b in blocks
        ]
