"""AG-UI. A run is a turn up to its answer or its next pause, and each round is one message."""

from collections.abc import Iterable, Iterator
from dataclasses import replace
from typing import Any, ClassVar

from ag_ui.core import ResumeEntry, RunAgentInput, ToolMessage, UserMessage
from msgspec import Struct
from pydantic import ValidationError
from starlette.responses import Response

from turnkeep import Event, Reply, Session, Tool, ToolCall
from turnkeep.server import chat
from turnkeep.server.client import Client, as_shape, checked_id, digest, refused_as
from turnkeep.server.errors import Refusal
from turnkeep.server.streams import EventStream, encode
from turnkeep.util.jsonio import Json, as_mapping

_DECISION_SCHEMA = {
    "type": "object",
    "properties": {
        "approved": {"type": "boolean"},
        "reason": {"type": "string"},
        "editedArgs": {"type": "object"},
    },
    "required": ["approved"],
}


class Decision(Struct, rename="camel"):
    approved: bool
    reason: str | None = None
    edited_args: Json | None = None


async def run(client: Client, body: Json, stream: EventStream) -> Response:
    """Takes the last user message, or decisions and results. With nothing new, it rejoins."""
    given = _validated(body)
    last = given.messages[-1] if given.messages else None
    asked = last if isinstance(last, UserMessage) else None
    prompt = _prompt(client, given, asked) if asked else None
    answers = [*map(_decision, given.resume or ())]
    answers += [_result(each) for each in given.messages if isinstance(each, ToolMessage)]
    session = await client.session(given.thread_id, create=bool(prompt))
    turns = await chat.turns_of(session)
    if asked and prompt and await _is_new(session, turns, given, asked.id, prompt):
        if any(answer.allow for answer in answers):  # Or the prompt would deny it.
            await chat.settle(session, answers)
        if any(turn.id == asked.id for turn in turns):
            await chat.drop_from(session, asked.id)
            del turns[[turn.id for turn in turns].index(asked.id) :]
        request_id = _request_id(session, given, asked.id)
        request_id = await prompt.submit(session, request_id, request_id)
        history = await _history(session, turns)
        history.append(asked.model_dump(mode="json", by_alias=True, exclude_none=True))
        return stream.of(session, request_id, _Events(given, asked.id, history))
    if await chat.settle(session, answers):
        turn = turns[-1]
        had = {*turn.results, *(each.call_id for each in answers if each.allow is None)}
        events = _Events(given, turn.id, await _history(session, turns), turn.rounds, had)
        return stream.of(session, turn.request_id, events)
    return await _rejoin(session, given, stream)


async def _is_new(
    session: Session, turns: list[chat.Turn], given: RunAgentInput, id: str, prompt: chat.Prompt
) -> bool:
    """AG-UI has no word for it: a stored prompt that comes in a new run is to be answered anew."""
    known = next((turn for turn in turns if turn.id == id), None)
    unfinished = await session.aunfinished()
    if not known:
        is_steering = any(m["metadata"]["entry"] == id for turn in turns for m in turn.rest)
        return not is_steering and id not in map(chat.message_id_in, unfinished)
    if known.request_id == _request_id(session, given, id) or given.resume:
        return False
    return known.request_id not in unfinished or known.prompt["content"] != prompt.text


async def _rejoin(session: Session, given: RunAgentInput, stream: EventStream) -> Response:
    request_id, turns = await chat.current(session), await chat.turns_of(session)
    if turns and request_id and turns[-1].request_id == request_id:
        turns[-1] = replace(turns[-1], rest=[])  # The follower gives it from its start.
    history = await _history(session, turns)
    prompt_id = chat.message_id_in(request_id) if request_id else turns[-1].id if turns else ""
    if request_id and not (turns and turns[-1].id == prompt_id):  # It is queued.
        own = (each for each in given.messages if each.id == prompt_id)
        history += [each.model_dump(mode="json", by_alias=True, exclude_none=True) for each in own]
    return stream.of(session, request_id, _Events(given, prompt_id, history, is_rejoining=True))


def _request_id(session: Session, given: RunAgentInput, message_id: str) -> str:
    unique = digest(f"{session.id}/{given.run_id}")
    return chat.request_id_for(checked_id(message_id, "A message's id"), unique)


def _validated(body: Json) -> RunAgentInput:
    try:
        return RunAgentInput.model_validate(body)
    except ValidationError as error:
        first = error.errors()[0]
        problem = f"{'.'.join(map(str, first['loc']))}: {first['msg']}"[:300]
        raise Refusal(f"The body is not AG-UI's RunAgentInput. {problem}.") from None


def _prompt(client: Client, given: RunAgentInput, message: UserMessage) -> chat.Prompt:
    options = client.settings(as_mapping(as_mapping(given.forwarded_props).get("settings")))
    if given.context and "instructions" in client.may_set:
        options["instructions"] = "\n\n".join(f"{c.description}: {c.value}" for c in given.context)
    own = {tool.name for tool in client.agent.tools if tool.fn is None}
    if declared := [tool for tool in given.tools or () if tool.name not in own]:
        client.require("tools")
        with refused_as("A tool needs a name of letters, digits, _ or -, and an object's schema."):
            options["outside_tools"] = [
                Tool(name=tool.name, description=tool.description, input_schema=tool.parameters)
                for tool in declared
            ]
    if isinstance(message.content, str):
        return chat.Prompt(message.content, [], options)
    texts, files = [], []
    for part in message.content:
        if part.type == "text":
            texts.append(part.text)
        elif part.source.type == "file":
            raise Refusal("An attachment is data. A client can name no file.")
        else:
            prefix = "data:;base64," if part.source.type == "data" else ""
            name = as_mapping(part.metadata).get("filename")
            files.append(chat.attachment(client, prefix + part.source.value, name))
    return chat.Prompt("\n\n".join(texts), files, options)


def _decision(entry: ResumeEntry) -> chat.Answer:
    if entry.status == "cancelled":
        return chat.Answer(entry.interrupt_id, False)
    said = as_shape(entry.payload, Decision)
    changed = said.edited_args if said.approved else None
    return chat.Answer(entry.interrupt_id, said.approved, said.reason, changed)


def _result(message: ToolMessage) -> chat.Answer:
    content = message.content
    if not isinstance(content, str):
        content = chat.result_text([part.model_dump() for part in content])
    return chat.Answer(message.tool_call_id, result=content, error=message.error)


class _Events:
    """`history` is what the client should have, with this turn's first `rounds` and `results`.

    It grows with what is told and stored, so that a snapshot is never ahead of the stream.
    """

    headers: ClassVar[dict[str, str]] = {}
    trailer = b""

    def __init__(
        self,
        given: RunAgentInput,
        prompt_id: str,
        history: list[Json],
        rounds: int = 0,
        results: Iterable[str] = (),
        *,
        is_rejoining: bool = False,
    ) -> None:
        self._run = {"threadId": given.thread_id, "runId": given.run_id}
        self._prompt_id, self._history, self._is_rejoining = prompt_id, history, is_rejoining
        self._rounds, self._results = rounds, {*results}
        self._calls = {call["id"] for message in history for call in message.get("toolCalls", ())}
        self._round = rounds
        self._stored: Json = {}
        self._said: dict[str, list[str]] = {"reasoning": [], "text": []}
        self._open: dict[str, list[Json]] = {}
        self._reply: Reply[Any] | None = None

    @property
    def _id(self) -> str:
        return f"{self._prompt_id}-{self._round}"

    def start(self) -> Iterator[Json]:
        yield {"type": "RUN_STARTED", **self._run}
        if self._is_rejoining:
            yield self._snapshot()

    def tell(self, events: list[Event]) -> Iterator[Json]:
        for event in chat.joined(events):
            if event.type == "done":
                self._reply = event.reply
            elif event.type == "tool_result":
                result = _tool_message(event.call_id, event.content, event.is_error)
                if all(each.get("toolCallId") != event.call_id for each in self._history):
                    self._history.append(result)
                if event.call_id not in self._results:
                    told = {key: result[key] for key in ("role", "toolCallId", "content")}
                    yield {"type": "TOOL_CALL_RESULT", "messageId": result["id"], **told}
            elif event.type in ("notice", "progress", "subagent", "output"):
                yield {"type": "CUSTOM", "name": event.type, "value": chat.aside(event)}
            elif event.round > self._rounds:
                yield from self._of_a_round(event)

    def end(self, pending: list[ToolCall]) -> Iterator[Json]:
        yield from self._close(*self._open)
        for call in pending:
            if call.call_id not in self._calls:  # A sub-agent's.
                yield from self._whole_call(call.call_id, call.name, call.input)
        reply, finished = self._reply, {"type": "RUN_FINISHED", **self._run}
        if reply and not pending and (sources := chat.sources(reply.messages)):
            yield {"type": "CUSTOM", "name": "sources", "value": sources}
        outcome: Json = {"type": "success"}
        if interrupts := [_interrupt(call) for call in pending if call.waits_for == "approval"]:
            outcome = {"type": "interrupt", "interrupts": interrupts}
        elif pending:
            outcome["pendingToolCallIds"] = [call.call_id for call in pending]
        has_output = reply and reply.output is not None
        result = {"result": reply.to_dict()["output"]} if reply and has_output else {}
        yield {**finished, "outcome": outcome, **result}

    def fail(self, error: Json) -> Iterator[Json]:
        yield from self._close(*self._open)
        if error["category"] == "cancelled":
            yield {"type": "RUN_FINISHED", **self._run, "outcome": {"type": "cancelled"}}
        else:
            yield {"type": "RUN_ERROR", "message": error["message"], "code": error["category"]}

    def _of_a_round(self, event: Event) -> Iterator[Json]:
        match event.type:
            case "text" | "reasoning":
                yield from self._say(event.type, event.text)
            case "tool_input" if event.call_id and event.call_id not in self._calls:
                if f"call {event.call_id}" not in self._open:
                    yield from self._open_call(event.call_id, event.name)
                yield {"type": "TOOL_CALL_ARGS", "toolCallId": event.call_id, "delta": event.text}
            case "tool_call":
                if f"call {event.call_id}" in self._open:
                    yield from self._close(f"call {event.call_id}")
                else:
                    yield from self._whole_call(event.call_id, event.name, event.input)
                self._calls.add(event.call_id)
                call = _call(event.call_id, event.name, event.input)
                self._stored.setdefault("toolCalls", []).append(call)
            case "round_start":
                yield from self._close(*self._open)
                self._round = event.round
            case "round_end":
                yield from self._close("reasoning", "text")
                self._history += _round_messages(self._id, *map("".join, self._said.values()))
                self._stored, self._said = self._history[-1], {"reasoning": [], "text": []}
            case "discard":
                yield from self._close(*self._open)
                # A client keeps the reasoning that a snapshot does not mention.
                void = {"id": f"{self._id}-reasoning", "role": "reasoning", "content": ""}
                yield self._snapshot(*([void] if self._said["reasoning"] else []))
                self._said = {"reasoning": [], "text": []}

    def _say(self, kind: str, text: str) -> Iterator[Json]:
        name = "TEXT_MESSAGE" if kind == "text" else "REASONING_MESSAGE"
        id = {"messageId": self._id if kind == "text" else f"{self._id}-reasoning"}
        if kind not in self._open:
            yield from self._close("reasoning")
            self._open[kind] = [{"type": f"{name}_END", **id}]
            if kind == "reasoning":
                self._open[kind].append({"type": "REASONING_END", **id})
                yield {"type": "REASONING_START", **id}
            yield {"type": f"{name}_START", "role": "assistant" if kind == "text" else kind, **id}
        self._said[kind].append(text)
        yield {"type": f"{name}_CONTENT", "delta": text, **id}

    def _open_call(self, call_id: str, name: str) -> Iterator[Json]:
        yield from self._close("reasoning", "text")
        self._open[f"call {call_id}"] = [{"type": "TOOL_CALL_END", "toolCallId": call_id}]
        call = {"toolCallId": call_id, "toolCallName": name, "parentMessageId": self._id}
        yield {"type": "TOOL_CALL_START", **call}

    def _whole_call(self, call_id: str, name: str, input: Json) -> Iterator[Json]:
        yield from self._open_call(call_id, name)
        yield {"type": "TOOL_CALL_ARGS", "toolCallId": call_id, "delta": encode(input).decode()}
        yield from self._close(f"call {call_id}")

    def _close(self, *keys: str) -> Iterator[Json]:
        for key in keys:
            yield from self._open.pop(key, ())

    def _snapshot(self, *more: Json) -> Json:
        return {"type": "MESSAGES_SNAPSHOT", "messages": [*self._history, *more]}


def _interrupt(call: ToolCall) -> Json:
    return {
        "id": call.call_id,
        "reason": "tool_call",
        "toolCallId": call.call_id,
        "message": f"Allow {call.name} with {encode(call.input).decode()}?",
        "responseSchema": _DECISION_SCHEMA,
    }


def _call(id: str, name: str, input: Json) -> Json:
    function = {"name": name, "arguments": encode(input).decode()}
    return {"id": id, "type": "function", "function": function}


def _round_messages(id: str, reasoning: str, text: str) -> list[Json]:
    thought = {"id": f"{id}-reasoning", "role": "reasoning", "content": reasoning}
    return [*([thought] if reasoning else []), {"id": id, "role": "assistant", "content": text}]


def _tool_message(call_id: str, content: Any, is_error: bool) -> Json:
    text = chat.result_text(content)
    message = {"id": f"{call_id}-result", "role": "tool", "toolCallId": call_id, "content": text}
    return message | ({"error": text} if is_error else {})


async def _history(session: Session, turns: list[chat.Turn]) -> list[Json]:
    history: list[Json] = []
    for turn in turns:
        content = words = turn.prompt["content"]
        if files := await chat.files_of(session, turn.prompt):
            content = [*([{"type": "text", "text": words}] if words else []), *map(_part, files)]
        history += [{"id": turn.id, "role": "user", "content": content}, *_answers(turn)]
    return history


def _part(file: Json) -> Json:
    kind, value = ("url", file["url"]) if file.get("url") else ("data", file["base64"])
    source = {"type": kind, "value": value, "mimeType": file["media_type"]}
    named = {"metadata": {"filename": file["name"]}} if file["name"] else {}
    return {"type": "image" if file["type"] == "image" else "document", "source": source, **named}


def _answers(turn: chat.Turn) -> Iterator[Json]:
    round = 0
    for message in turn.rest:
        metadata, content = message["metadata"], message["content"]
        if message["role"] == "user":
            yield {"id": metadata["entry"], "role": "user", "content": content}
        elif message["role"] == "tool":
            yield _tool_message(metadata["tool_call_id"], content, metadata["is_error"])
        else:
            round += 1
            said = _round_messages(f"{turn.id}-{round}", metadata.get("reasoning", ""), content)
            if "partial" not in metadata and (calls := metadata.get("tool_calls")):
                said[-1]["toolCalls"] = [_call(c["id"], c["name"], c["input"]) for c in calls]
            yield from said
