"""What each Claude model refuses. Kept apart from the provider's tables, so as to check them."""

import re
from typing import NamedTuple

_ID = r"(.*[./])?claude-({})([-@]\d{{8}})?(-v\d+(:\d+)?)?"
_ALL = ("low", "medium", "high", "xhigh", "max")


class Rules(NamedTuple):
    thinking: tuple[str, ...] = ("adaptive", "enabled", "disabled", "between_tools")
    efforts: tuple[str, ...] = _ALL
    forced_tools: bool = True
    checks_prefix: bool = True
    system_role: bool = True
    prefill: bool = False
    off_caps_effort: bool = False


_MANUAL = Rules(("enabled", "disabled"), (), checks_prefix=False, system_role=False, prefill=True)
_MODELS = {
    "sonnet-5-5": Rules(("adaptive", "between_tools"), forced_tools=False, off_caps_effort=True),
    "opus-5-[56]|sonnet-5-6|(fable|mythos)-5-[12]": Rules(("adaptive",), forced_tools=False),
    "haiku-5-5": Rules(("adaptive", "disabled"), off_caps_effort=True),
    "(fable|mythos)-5": Rules(("adaptive",), checks_prefix=False),
    "opus-5": Rules(("adaptive", "disabled"), checks_prefix=False, off_caps_effort=True),
    "opus-4-8": Rules(("adaptive", "disabled"), checks_prefix=False),
    "sonnet-5|opus-4-7": Rules(("adaptive", "disabled"), checks_prefix=False, system_role=False),
    "(opus|sonnet)-4-6": Rules(
        ("adaptive", "enabled", "disabled"),
        ("low", "medium", "high", "max"),
        checks_prefix=False,
        system_role=False,
    ),
    "opus-4-5": _MANUAL._replace(efforts=("low", "medium", "high")),
    "(haiku|sonnet)-4-5": _MANUAL,
}


def rules_for(model: str) -> Rules:
    """A model that is not listed takes every option, and checks its prefix."""
    found = (r for name, r in _MODELS.items() if re.fullmatch(_ID.format(name), model))
    return next(found, Rules())
