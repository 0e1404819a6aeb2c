"""Tools, as a program declares them."""

import inspect
import re
from collections.abc import Callable, Iterable, MutableMapping
from dataclasses import dataclass, field, replace
from functools import cached_property, partial
from typing import Any, Generic, TypeVar, cast

from turnkeep.core.errors import ConfigError
from turnkeep.core.messages import ToolCall
from turnkeep.core.records import TOOL_NAME, ToolSpec
from turnkeep.util.jsonio import Json, clean

T = TypeVar("T")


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
        approval: bool | Callable[[ToolCall], bool] = False,
        strict: bool = False,
        polled: bool = False,
    ) -> None:
        """With `strict`, an endpoint that can will hold the arguments to the schema."""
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
            self._read_function(fn, infer_schema=input_schema is None)
        self._check()

    @cached_property
    def is_async(self) -> bool:
        callables = self.fn, type(self.fn).__call__
        return any(map(inspect.iscoroutinefunction, callables))

    def spec(self) -> ToolSpec:
        """What the model is told."""
        described = {"description": self.description} if self.description else {}
        spec = {"name": self.name, **described, "input_schema": self.input_schema}
        return cast(ToolSpec, clean(spec | ({"strict": True} if self.strict else {})))

    def bind(self, call: ToolCall, context: ToolContext[Any]) -> Callable[[], Any]:
        """The call, ready to run. Raises ToolError if its arguments are wrong."""
        assert self.fn
        try:
            positional, named = self._signature.bind(call.input, context)
        except ValueError as error:
            raise ToolError(f"Invalid arguments for {self.name}: {error}") from None
        return partial(self.fn, *positional, **named)

    def needs_approval(self, call: ToolCall) -> bool:
        if not callable(self.approval):
            return self.approval
        try:
            # What the tool would get: "13" must not slip past a check for 13.
            received = self._signature.as_received(call.input)
            return bool(self.approval(replace(call, input=received)))
        except Exception:  # The model chose the input, so a predicate that trips must not mean yes.
            return True

    def __repr__(self) -> str:
        return f"Tool({self.name!r})"

    def _read_function(self, fn: Callable[..., Any], *, infer_schema: bool) -> None:
        from turnkeep.tools.signatures import Signature  # An agent without tools skips pydantic.

        if not callable(fn):
            raise ConfigError(f"A tool is a function or a Tool, not a {type(fn).__name__}.")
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


ToolLike = Tool | Callable[..., Any]


class Toolbox:
    """An agent's tools, in order of name, so that one set always makes the same request."""

    def __init__(self, tools: Iterable[ToolLike] = ()) -> None:
        if not isinstance(tools, Iterable):
            raise ConfigError("tools takes a list: write tools=[my_function].")
        self.by_name: dict[str, Tool] = {}
        for tool in (each if isinstance(each, Tool) else Tool(each) for each in tools):
            if self.by_name.setdefault(tool.name, tool) is not tool:
                raise ConfigError(
                    f"Two tools are named {tool.name}. Rename one: Tool(fn, name=...)."
                )
        self.specs = [self.by_name[name].spec() for name in sorted(self.by_name)]
