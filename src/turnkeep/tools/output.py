"""Structured output: a schema to ask for, and the check of what comes back."""

import json
from collections.abc import Callable
from contextlib import suppress
from dataclasses import replace
from functools import cached_property
from itertools import islice
from typing import Any

from turnkeep.core.errors import ConfigError, OutputError
from turnkeep.core.messages import OUTPUT_TOOL, Message, Reply
from turnkeep.tools.tool import Tool, ToolError
from turnkeep.util.jsonio import Json, clean, dumps, loads
from turnkeep.util.text import one_line

_COMBINATORS = {"oneOf", "anyOf", "allOf"}


class Output:
    """From a type that pydantic can check, or from a JSON schema."""

    def __init__(self, wanted: Any) -> None:
        self.schema, self._check = (
            _of_schema(wanted) if isinstance(wanted, dict) else _of_type(wanted)
        )
        # A tool's arguments are always an object.
        self._is_wrapped = self.schema.get("type") != "object" or bool(
            self.schema.keys() & _COMBINATORS
        )

    @cached_property
    def tool(self) -> Tool:
        """The way to answer where the endpoint cannot enforce a schema."""

        async def accept(**arguments: Any) -> str:
            try:
                self._from_arguments(arguments)
            except ValueError as error:
                raise ToolError(
                    f"The answer is not valid: {error}. Call {OUTPUT_TOOL} again."
                ) from None
            return "Accepted."

        schema = self.schema
        if self._is_wrapped:
            shared: Json = {key: schema[key] for key in ("$defs", "definitions") if key in schema}
            value = {key: each for key, each in schema.items() if key not in shared}
            schema = {
                "type": "object",
                "properties": {"value": value},
                "required": ["value"],
                **shared,
            }
        description = (
            "Give your final answer. Always answer by calling this tool, never in plain text."
        )
        return Tool(accept, name=OUTPUT_TOOL, description=description, input_schema=schema)

    def read(self, message: Message) -> Any:
        """The value in a reply. Raises ValueError, in words for the model, if it holds none."""
        metadata = message["metadata"]
        if metadata["stop_reason"] not in ("end_turn", "tool_use", "stop_sequence"):
            raise ValueError(f"the reply ended early ({metadata.get('raw_stop_reason')})")
        if calls := metadata.get("tool_calls"):
            for call in calls:
                if call["name"] == OUTPUT_TOOL and "error" not in call:
                    return self._from_arguments(call["input"])
            raise ValueError("the turn ended before an answer")
        try:
            value = loads(_unfenced(message["content"]))
        except ValueError:
            raise ValueError("the reply is not JSON") from None
        return self._check(clean(value))

    def fill(self, reply: Reply[Any]) -> Reply[Any]:
        """The turn's reply with its `output`. Raises OutputError if it holds none."""
        answers = [
            m for m in reply.messages if m["role"] == "assistant" and "partial" not in m["metadata"]
        ]
        try:
            if not answers:
                raise ValueError("it stopped at a limit before any reply")
            value = self.read(answers[-1])
        except ValueError as error:
            raise OutputError(f"The turn gave no valid output: {error}.", reply) from None
        is_paused = reply.stop_reason == "approval"
        calls = answers[-1]["metadata"].get("tool_calls", ())
        written = (dumps(call["input"]).decode() for call in calls if call["name"] == OUTPUT_TOOL)
        return replace(
            reply,
            text=next(written, reply.text),
            output=value,
            stop_reason="approval" if is_paused else "end_turn",
        )

    def plain(self, message: Message) -> Any:
        """What a reply gives as its answer, unchecked. None if it gives none."""
        for call in message["metadata"].get("tool_calls", ()):
            if call["name"] == OUTPUT_TOOL:
                return self.unwrapped(call["input"])
        with suppress(ValueError):
            return loads(_unfenced(message["content"]))
        return None

    def unwrapped(self, arguments: Json) -> Any:
        return arguments.get("value") if self._is_wrapped else arguments

    def _from_arguments(self, arguments: Json) -> Any:
        if self._is_wrapped and "value" not in arguments:
            raise ValueError("value: Field required")
        return self._check(arguments["value"] if self._is_wrapped else arguments)


def _unfenced(text: str) -> str:
    first, _, rest = text.strip().partition("\n")
    return rest.removesuffix("```") if first.strip().lower() in ("```", "```json") else text


def _of_type(wanted: Any) -> tuple[Json, Callable[[Any], Any]]:
    import pydantic

    from turnkeep.tools.signatures import Untitled, checkable, explain

    try:
        adapter: pydantic.TypeAdapter[Any] = pydantic.TypeAdapter(checkable(wanted))
        schema = adapter.json_schema(schema_generator=Untitled)
    except Exception as error:
        raise ConfigError(
            f"output cannot be {wanted!r}: {str(error).partition('. ')[0]}. Use a dataclass, a "
            "pydantic model, a TypedDict, a list of those, or a JSON schema."
        ) from None

    def check(value: Any) -> Any:
        try:
            return adapter.validate_json(json.dumps(value))  # JSON's rules, for strict models too.
        except pydantic.ValidationError as error:
            raise ValueError(explain(error)) from None

    return schema, check


def _of_schema(schema: Json) -> tuple[Json, Callable[[Any], Any]]:
    import jsonschema_rs  # Its patterns take linear time, or else stop after a bounded search.

    try:
        schema = clean(schema)
        known = {k: v for k, v in schema.items() if k != "$schema" or "json-schema.org" in v}
        validator = jsonschema_rs.validator_for(known, offline=True, validate_formats=False)
    except (ValueError, TypeError, jsonschema_rs.ReferencingError) as error:
        problem = str(error).splitlines()[0]
        raise ConfigError(f"output is not a JSON schema: {problem}.") from None
    anything: list[Any] = [None, 0, "", [], {}]
    if all(map(validator.is_valid, anything)) and not _has_properties(schema):
        raise ConfigError(
            'output is a schema that any answer would fit. Write one such as {"type": "object", '
            '"properties": {...}}, and not an example or a wrapper around one.'
        )

    def check(value: Any) -> Any:
        problems = [
            f"${''.join(map(_step, each.instance_path))}: {one_line(each.message, 500)}"
            for each in islice(validator.iter_errors(value), 10)
        ]
        if problems:
            raise ValueError("; ".join(problems))
        return value

    return schema, check


def _has_properties(schema: Json) -> bool:
    parts = [schema, *schema.get("$defs", {}).values(), *schema.get("allOf", ())]
    return any(isinstance(each, dict) and "properties" in each for each in parts)


def _step(key: str | int) -> str:
    return f"[{key}]" if isinstance(key, int) else f".{key}"
