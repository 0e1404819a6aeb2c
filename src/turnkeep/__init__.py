"""A runtime for agents on the Anthropic Messages protocol."""

from importlib import import_module
from typing import TYPE_CHECKING, Any


def _load(name: str) -> Any:
    # Loaded on first use, so that `turnkeep --help` and plugins do not pay for the engine.
    if name.startswith("_") and name != "__all__":
        raise AttributeError(name)
    try:
        return getattr(import_module("turnkeep._api"), name)
    except AttributeError:
        raise AttributeError(f"module 'turnkeep' has no attribute {name!r}") from None


def __dir__() -> list[str]:
    return list(_load("__all__"))


if TYPE_CHECKING:
    from turnkeep._api import *  # noqa: F403
else:
    __getattr__ = _load  # A type checker that saw this would pass any misspelt name.
