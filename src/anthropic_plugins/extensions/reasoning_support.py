"""What a model offers for reasoning. Config beats discovery, and discovery beats the tables."""

from typing import Literal

import msgspec

from anthropic_plugins.endpoints.model_table import look_up
from anthropic_plugins.endpoints.profiles import Profile, profile_of
from turnkeep.core.errors import ConfigError
from turnkeep.core.plugins import Model
from turnkeep.core.settings import Config
from turnkeep.util.jsonio import Json

# Each mode, with the `thinking.type` values that can stand for it, the better first.
MODES = {
    "disabled": ("disabled", "between_tools"),
    "manual": ("enabled",),
    "adaptive": ("adaptive",),
}
_EFFORT_ORDER = ("minimal", "low", "medium", "high", "xhigh", "max")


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


def support_of(config: Config, model: Model) -> Support:
    profile = profile_of(config)
    table = (
        look_up("extensions/reasoning_models.toml", model["id"]) if profile.serves_claude else {}
    )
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
