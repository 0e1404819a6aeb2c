"""The provider's settings."""

from typing import Any, Literal

from turnkeep.core.endpoints import endpoint_settings
from turnkeep.core.prices import PRICES
from turnkeep.core.settings import Name, Setting
from turnkeep.util.jsonio import Json

OFFICIAL_URL = "https://api.openai.com/v1"

_NOT_OPTIONS = {
    "instructions": "give the Agent a system prompt",
    "tools": "give the Agent its tools",
    "stream": "use the streaming setting",
    **dict.fromkeys(
        ("input", "store", "previous_response_id", "conversation", "background"),
        "turnkeep keeps the conversation itself",
    ),
}


def _options(options: Json) -> Json:
    for name in options.keys() & _NOT_OPTIONS:
        raise ValueError(f"{name} cannot be set here; {_NOT_OPTIONS[name]}")
    return options


SETTINGS = (
    *endpoint_settings(OFFICIAL_URL),
    PRICES,
    Setting(
        "openai_reasoning_effort",
        Name,
        "How hard the model reasons: one of its own levels, such as `low` or `high`.",
        label="Effort",
        icon="sliders",
        normalize=lambda level: level.strip().lower(),
    ),
    Setting(
        "openai_reasoning_summary",
        Literal["auto", "concise", "detailed", "none"],
        "How much of its reasoning the model shows. By default, `auto` where it reasons.",
        label="Reasoning summary",
        icon="eye",
    ),
    Setting(
        "openai_request_options",
        dict[str, Any],
        "Fields laid over the request last of all. A null removes one.",
        trusted=True,
        normalize=_options,
    ),
)
