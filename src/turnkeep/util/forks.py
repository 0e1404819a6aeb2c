"""A forked child has none of its parent's threads, so whatever relies on them starts afresh."""

import os
import weakref
from typing import Any, Protocol


class _Resettable(Protocol):
    def reset(self) -> None: ...


_watched: "weakref.WeakSet[_Resettable]" = weakref.WeakSet()
# Finalizing an inherited loop or connection would disturb the parent, which shares its descriptors.
_inherited: list[dict[str, Any]] = []


def reset_after_fork(owner: _Resettable) -> None:
    _watched.add(owner)


def _reset_all() -> None:
    for owner in list(_watched):
        _inherited.append(dict(vars(owner)))
        owner.reset()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_reset_all)
