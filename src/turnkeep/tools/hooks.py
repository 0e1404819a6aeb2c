"""Hooks: objects whose methods wrap a turn, a tool call or a request. The first is outermost."""

import inspect
import re
from collections.abc import Awaitable, Callable, Iterable, Sequence
from typing import Any

from turnkeep.core.errors import ConfigError, suggest

Wrapper = Callable[..., Awaitable[Any]]

_PARAMETERS = {
    "wrap_turn": ("context", "proceed"),
    "wrap_tool": ("call", "context", "proceed"),
    "wrap_request": ("request", "context", "proceed"),
}
_A_HOOKS = r"wrap(?!ped|per)"


class Hooks:
    def __init__(self, hooks: Iterable[object] = ()) -> None:
        if not isinstance(hooks, Iterable):
            raise ConfigError("hooks takes a list: write hooks=[MyHook()].")
        self.all = [*map(_checked, hooks)]
        self.turn, self.tool, self.request = (
            [getattr(hook, name) for hook in self.all if hasattr(hook, name)]
            for name in _PARAMETERS
        )


def _checked(hook: object) -> object:
    """A guard that is declared wrongly would never run, so it is refused."""
    if inspect.isclass(hook):
        raise ConfigError(f"A hook is an object, not a class: write {hook.__name__}().")
    kind, names = type(hook).__name__, [name for name in dir(hook) if re.match(_A_HOOKS, name)]
    if not names:
        raise ConfigError(f"This {kind} is no hook. Give it any of {', '.join(_PARAMETERS)}.")
    for name in names:
        if name not in _PARAMETERS:
            raise ConfigError(f"{kind}.{name} would never run. {suggest(name, _PARAMETERS)}")
        method, wanted = getattr(hook, name), _PARAMETERS[name]
        try:
            inspect.signature(method).bind(*wanted)
        except TypeError:
            method = None
        if not inspect.iscoroutinefunction(method):
            raise ConfigError(
                f"{kind}.{name} is declared wrongly. "
                f"Write `async def {name}(self, {', '.join(wanted)})`."
            )
    return hook


def once(proceed: Wrapper, wrapper: Wrapper) -> Wrapper:
    is_used = False

    def guarded(*arguments: Any) -> Awaitable[Any]:
        nonlocal is_used
        if is_used:
            raise ConfigError(f"{name_of(wrapper)} called proceed twice. It may do so only once.")
        is_used = True
        return proceed(*arguments)

    return guarded


async def wrap_turn(wrappers: Sequence[Wrapper], context: object, work: Wrapper) -> None:
    """An error of the turn, or of an inner hook, stands even if a hook catches it."""

    async def level(at: int) -> Any:
        if at == len(wrappers):
            return await work()
        outcomes: list[Any] = []

        async def proceed() -> Any:
            try:
                outcomes.append(await level(at + 1))
            except BaseException as error:
                outcomes.append(error)
                raise
            return outcomes[0]

        await wrappers[at](context, once(proceed, wrappers[at]))
        if not outcomes:
            raise ConfigError(f"{name_of(wrappers[at])} did not await proceed(). To refuse, raise.")
        if isinstance(outcomes[0], BaseException):
            raise outcomes[0]
        return outcomes[0]

    await level(0)


def name_of(wrapper: Wrapper) -> str:
    return getattr(wrapper, "__qualname__", "A hook")
