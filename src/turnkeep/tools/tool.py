"""Tools, as a program declares them."""

import inspect
import re
from collections.abc import Callable, Iterable, Mapping, MutableMapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from functools import cached_property, partial
from typing import Any, Generic, Protocol, TypeVar, cast

from turnkeep.core.errors import ConfigError, TurnkeepError
from turnkeep.core.messages import ToolCall
from turnkeep.core.records import TOOL_NAME, ToolSpec
from turnkeep.util import threads
from turnkeep.util.jsonio import Json, clean, clean_text
from turnkeep.util.threads import Stop

T = TypeVar("T")

_NOT_NATIVE = ("name", "description", "input_schema", "cache_control")


class ToolError(Exception):
    """Raise it in a tool to give the model an error in exactly these words."""


@dataclass(frozen=True, slots=True, repr=False)
class ToolContext(Generic[T]):
    """Annotate a tool's parameter with it to get the turn's `context`. The model never sees it."""

    value: T
    session_id: str | None
    call_id: str
    state: MutableMapping[str, Any] = field(default_factory=dict)
    """JSON that the session keeps for its tools. What a call sets is stored with its result."""
    redact: Callable[[str], str] = str
    """Takes known secrets out of a text. A tool that cuts its own output calls it first."""
    owner: str | None = None
    turn_id: str = ""
    """The id of the entry that holds the turn's prompt."""
    request_id: str = ""
    emit: Callable[[Any], None] = lambda data: None
    """Gives readers a `progress` event. It is never stored or sent."""
    tell: Callable[[str], None] = lambda text: None
    """Adds a note to the model's next request."""
    _stop: Stop = field(default_factory=Stop)
    _is_approved: Callable[[], bool] = bool

    @property
    def approved(self) -> bool:
        """Whether this call was asked about and allowed, as against running unasked."""
        return self._is_approved()

    @property
    def cancelled(self) -> bool:
        """For a sync tool to poll, since its thread cannot be stopped."""
        return self._stop.is_set


def with_context(function: Callable[..., Any], context: ToolContext[Any]) -> Callable[..., Any]:
    """A callback with the context filled in, if it has a parameter of that type."""
    with suppress(TypeError, ValueError):  # A built-in may have no signature.
        for each in inspect.signature(function).parameters.values():
            if re.search(r"\bToolContext\b", str(each.annotation)):
                rest = inspect.signature(function).parameters
                if next(iter(rest)) == each.name and len(rest) > 1:
                    return partial(function, context)
                return partial(function, **{each.name: context})
    return function


class Tool:
    """A function that the model may call. Without `fn`, the turn waits for an outside result."""

    def __init__(
        self,
        fn: Callable[..., Any] | None = None,
        *,
        name: str | None = None,
        description: str | None = None,
        input_schema: Json | None = None,
        sequential: bool = False,
        timeout: float | None = None,
        approval: bool | Callable[..., bool] = False,
        strict: bool = False,
        polled: bool = False,
        idempotent: bool = False,
        definition: Mapping[str, Any] | None = None,
    ) -> None:
        """Each argument is also an attribute.

        Args:
            name: In place of the function's. Up to 128 letters, digits, `_` or `-`.
            description: In place of its docstring.
            input_schema: The JSON schema of an object, in place of its annotations.
            sequential: It runs alone, in call order. Other calls of one reply run side by side.
            timeout: Seconds, after which the call gets an error result.
            approval: True, or a predicate that says whether a call must be approved.
            strict: An endpoint that can will hold the arguments to the schema. That covers the
                first 20 such tools, with up to 24 optional and 16 union parameters in all.
            polled: The model is meant to call it again and again, so that is not taken for a loop.
            idempotent: After a crash or a cancel it runs again, in place of "outcome unknown".
            definition: A tool in the provider's own format, such as one of its typed client tools.
        """
        native = dict(definition or {})
        name, description = (
            given or native.pop(key, None)
            for key, given in [("name", name), ("description", description)]
        )
        input_schema = native.pop("input_schema", None) if input_schema is None else input_schema
        strict = strict or bool(native.pop("strict", False))
        self._native = {
            k: v for k, v in native.items() if k not in _NOT_NATIVE and (k, v) != ("type", "custom")
        }
        self.idempotent = idempotent
        self.agent: Any = None
        """The engine's sub-agent, which runs the task that `fn` gives."""
        self.fn = fn
        self.strict = strict
        self.polled = polled
        self.sequential = sequential
        self.timeout = timeout
        self.approval = approval
        self.name = name or ""
        self.description = description or ""
        self.input_schema = input_schema or {"type": "object", "properties": {}}
        if fn is not None:
            self._read_function(
                fn, infer_schema=input_schema is None and "type" not in self._native
            )
        self._check()

    @cached_property
    def is_async(self) -> bool:
        callables = self.fn, type(self.fn).__call__
        return any(map(inspect.iscoroutinefunction, callables))

    def spec(self) -> ToolSpec:
        """What the model is told."""
        described = {"description": self.description} if self.description else {}
        spec: Json = {"name": self.name, **described, "input_schema": self.input_schema}
        spec |= {"native": self._native} if self._native else {}
        return cast(ToolSpec, clean(spec | ({"strict": True} if self.strict else {})))

    def bind(self, call: ToolCall, context: ToolContext[Any]) -> Callable[[], Any]:
        """The call, ready to run. Raises ToolError if its arguments are wrong."""
        assert self.fn
        try:
            positional, named = self._signature.bind(call.input, context)
        except ValueError as error:
            raise ToolError(f"Invalid arguments for {self.name}: {error}") from None
        return partial(self.fn, *positional, **named)

    def needs_approval(self, call: ToolCall, context: ToolContext[Any]) -> bool:
        """Raises ToolError if the predicate denies the call."""
        if not callable(self.approval):
            return self.approval
        try:
            # What the tool would get: "13" must not slip past a check for 13.
            received = self._signature.as_received(call.input)
            return bool(with_context(self.approval, context)(replace(call, input=received)))
        except ToolError:
            raise
        except Exception:  # The model chose the input, so a predicate that trips must not mean yes.
            return True

    def __repr__(self) -> str:
        return f"Tool({self.name!r})"

    def _read_function(self, fn: Callable[..., Any], *, infer_schema: bool) -> None:
        from turnkeep.tools.signatures import Signature  # An agent without tools skips pydantic.

        if not callable(fn):
            hint = " Write agent.as_tool()." if hasattr(fn, "as_tool") else ""
            raise ConfigError(f"A tool is a function or a Tool, not a {type(fn).__name__}.{hint}")
        try:
            self._signature = Signature(fn, ToolContext, is_described=not infer_schema)
            if infer_schema:
                self.input_schema = self._signature.schema()
        except Exception as error:
            cause = str(error).partition(". ")[0]
            raise ConfigError(
                f"Cannot make a schema for {getattr(fn, '__name__', 'a tool')}: {cause}. Annotate "
                "its parameters with types that JSON can hold and that its module defines."
            ) from None
        self.name = self.name or self._signature.name
        self.description = self.description or self._signature.description

    def _check(self) -> None:
        if not (isinstance(self.name, str) and re.match(TOOL_NAME, self.name)):
            raise ConfigError(
                f"{self.name!r} cannot name a tool. Give Tool(name=...) up to 128 letters, "
                "digits, '_' or '-'."
            )
        try:
            schema = self.spec()["input_schema"]
        except ValueError as error:
            raise ConfigError(f"The input_schema of {self.name} must be JSON: {error}.") from None
        if not isinstance(self.description, str) or not isinstance(schema, dict):
            raise ConfigError(f"{self.name} needs text as description, and a dict as input_schema.")
        if schema.get("type") != "object" or schema.keys() & {"oneOf", "anyOf", "allOf"}:
            raise ConfigError(
                f'The input_schema of {self.name} must have "type": "object", and no oneOf, anyOf '
                "or allOf at its root. Move the alternatives into a property."
            )
        if self.timeout is not None and not (
            isinstance(self.timeout, int | float) and self.timeout > 0
        ):
            raise ConfigError(f"The timeout of {self.name} must be a positive number of seconds.")
        if inspect.iscoroutinefunction(self.approval):
            raise ConfigError(
                f"The approval of {self.name} cannot be async. Give that to Agent(approve=...)."
            )


class Toolset:
    """Tools that may change. `fn(context)`, sync or async, is asked before each round.

    A string among what it gives is added to the system prompt.
    """

    def __init__(self, fn: Callable[[ToolContext[Any]], Any]) -> None:
        if not callable(fn):
            raise ConfigError("A Toolset takes a function from the context to a list of tools.")
        self.fn = fn


class SdkTool(Protocol):
    """Such as a function under the Anthropic SDK's `@beta_tool`."""

    def to_dict(self) -> Any: ...
    def call(self, input: object) -> Any: ...


ToolLike = Tool | Toolset | Callable[..., Any] | Mapping[str, Any] | SdkTool


def _as_tool(given: Any) -> Tool:
    if isinstance(given, Tool):
        return given
    if isinstance(given, Mapping):
        return Tool(definition=given)
    if hasattr(given, "to_dict") and hasattr(given, "call"):
        return Tool(lambda **arguments: given.call(arguments), definition=given.to_dict())
    return Tool(given)


class Toolbox:
    """An agent's tools, in order of name, so that one set always makes the same request."""

    def __init__(
        self, tools: Iterable[ToolLike] | Toolset = (), instructions: Sequence[str] = ()
    ) -> None:
        if not isinstance(tools, Iterable | Toolset) or isinstance(tools, Mapping):
            raise ConfigError("tools takes a list: write tools=[my_function].")
        given = [tools] if isinstance(tools, Toolset) else list(tools)
        self.toolsets = [each for each in given if isinstance(each, Toolset)]
        self.instructions = instructions
        self.by_name: dict[str, Tool] = {}
        for tool in (_as_tool(each) for each in given if not isinstance(each, Toolset)):
            if self.by_name.setdefault(tool.name, tool) is not tool:
                raise ConfigError(
                    f"Two tools are named {tool.name}. Rename one: Tool(fn, name=...)."
                )
        self.specs = [self.by_name[name].spec() for name in sorted(self.by_name)]
        self._made_from: list[Any] | None = None
        self._with_one_more: tuple[Tool, Toolbox] | None = None

    async def resolve(self, context: ToolContext[Any], previous: "Toolbox") -> "Toolbox":
        """With what the toolsets give now. That is `previous`, if they give the same as before."""
        given = [each for toolset in self.toolsets for each in await _expanded(toolset, context)]
        if given == previous._made_from:
            return previous
        tools = [each for each in given if not isinstance(each, str)]
        words = [clean_text(each) for each in given if isinstance(each, str) and each.strip()]
        resolved = Toolbox([*self.by_name.values(), *tools], words)
        resolved._made_from = given
        return resolved

    def checked_outside(self, tools: object) -> list[Json]:
        """A turn's own tools, in the form in which its prompt keeps them."""
        if not isinstance(tools, list | tuple) or not all(
            isinstance(tool, Tool) and not tool.fn and not tool.approval for tool in tools
        ):
            raise ConfigError("outside_tools is a list of Tool objects with no fn or approval.")
        Toolbox([*self.by_name.values(), *tools])
        return [dict(tool.spec()) for tool in tools]

    def with_outside(self, specs: Sequence[Json]) -> "Toolbox":
        """An imported prompt may have them too, so none is a tool that the endpoint runs."""
        keys = "name", "description", "input_schema"
        outside = [Tool(**{key: spec[key] for key in keys if key in spec}) for spec in specs]
        return Toolbox([*self.by_name.values(), *self.toolsets, *outside])

    def plus(self, tool: Tool) -> "Toolbox":
        if not (known := self._with_one_more) or known[0] is not tool:
            known = self._with_one_more = (
                tool,
                Toolbox([*self.by_name.values(), tool], self.instructions),
            )
        return known[1]


async def _expanded(toolset: Toolset, context: ToolContext[Any]) -> list[Any]:
    try:
        given = await threads.call(toolset.fn, context)
        if isinstance(given, str | Mapping) or not isinstance(given, Iterable):
            raise TypeError(f"it must give a list of tools, not a {type(given).__name__}")
        given = list(given)
    except TurnkeepError:
        raise
    except Exception as error:
        name = getattr(toolset.fn, "__qualname__", "")
        raise ConfigError(context.redact(f"The toolset {name} failed: {error!r}.")) from error
    return [
        each
        for item in given
        for each in (await _expanded(item, context) if isinstance(item, Toolset) else [item])
    ]
