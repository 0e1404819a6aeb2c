"""A runtime for agents on the Anthropic Messages protocol."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from turnkeep._api import *  # noqa: F403


def __getattr__(name: str) -> Any:
    # Loaded on first use, so that `turnkeep --help` and plugins do not pay for the engine.
    if name.startswith("_") and name != "__all__":
        raise AttributeError(name)
    try:
        return getattr(import_module("turnkeep._api"), name)
    except AttributeError:
        raise AttributeError(f"module 'turnkeep' has no attribute {name!r}") from None


def __dir__() -> list[str]:
    return list(__getattr__("__all__"))
