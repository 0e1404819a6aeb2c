"""The AI SDK's UI message stream, for `useChat`. A turn's answer is one assistant message.

A call is marked `providerExecuted` unless the turn has paused for it. So the page's `onToolCall`
and `sendAutomaticallyWhen` act on just what waits for them, however often a turn is replayed.
"""

from collections.abc import Iterable, Iterator
from contextlib import suppress
from typing import Any, ClassVar, Literal

from msgspec import Struct
from starlette.responses import Response

from turnkeep import Event, Message, Reply, Session, SessionNotFound, ToolCall, ToolResultEvent
from turnkeep.server import chat
from turnkeep.server.client import Client, as_shape, checked_id, json_response
from turnkeep.server.errors import Refusal
from turnkeep.server.streams import EventStream
from turnkeep.util.jsonio import Json, as_mapping, clean, loads, mappings_in

_FINISH_REASONS = {
    "end_turn": "stop",
    "stop_sequence": "stop",
    "tool_use": "tool-calls",
    "approval": "tool-calls",
    "max_tokens": "length",
    "context_window": "length",
    "refusal": "content-filter",
}
# A page sends no decision while a call of the same step lacks an output, as a sub-agent's does.
_STAND_IN = "Its sub-agent is waiting."


class Approval(Struct):
    approved: bool | None = None
    reason: str | None = None


class Part(Struct, rename="camel"):
    type: str
    text: str = ""
    url: str = ""
    filename: str | None = None
    tool_call_id: str = ""
    state: str = ""
    approval: Approval | None = None
    output: Any = None
    error_text: str | None = None


class UIMessage(Struct):
    id: str
    role: Literal["user", "assistant"]
    parts: list[Part]


class ChatRequest(Struct, rename="camel"):
    id: str
    messages: list[Any]
    trigger: Literal["submit-message", "regenerate-message"] = "submit-message"
    message_id: str | None = None
    settings: Json = {}


async def send(client: Client, body: ChatRequest, stream: EventStream) -> Response:
    """Takes the last message: a prompt, or an answer with decisions and results in it."""
    last = as_shape(body.messages[-1] if body.messages else None, UIMessage)
    if last.role == "assistant":
        return await _go_on(await client.session(body.id), last, stream)
    prompt = chat.Prompt(
        "\n\n".join(part.text for part in last.parts if part.type == "text"),
        [chat.attachment(client, p.url, p.filename) for p in last.parts if p.type == "file"],
        client.settings(body.settings),
    )
    message_id = checked_id(last.id, "A message's id")
    session = await client.session(body.id, create=True)
    if replaces := body.trigger == "regenerate-message" or body.message_id == message_id:
        await chat.drop_from(session, message_id)
    key = None if replaces else message_id
    request_id = await prompt.submit(session, chat.request_id_for(message_id), key)
    chunks = _Chunks(message_id)
    earlier = (
        part for each in body.messages for part in mappings_in(as_mapping(each).get("parts"))
    )
    chunks.used_ids = {str(part["toolCallId"]) for part in earlier if "toolCallId" in part}
    return stream.of(session, request_id, chunks)


async def rejoin(client: Client, stream: EventStream) -> Response:
    """The answer under way, from its start. 204 if there is none."""
    with suppress(SessionNotFound):
        session = await client.session()
        request_id = await chat.current(session)
        if not request_id and any(call.waits_for == "result" for call in await session.apending()):
            request_id = (await chat.turns_of(session))[-1].request_id  # The page has to run it.
        if request_id:
            return stream.of(session, request_id, _Chunks(chat.message_id_in(request_id)))
    return Response(status_code=204)


async def messages(client: Client) -> Response:
    """The stored history as UI messages. A chat that has not begun has none."""
    shown: list[Json] = []
    with suppress(SessionNotFound):
        session = await client.session()
        turns, pending = await chat.turns_of(session), await session.apending()
        for turn in turns:
            parts = [*map(_file, await chat.files_of(session, turn.prompt))]
            parts += [{"type": "text", "text": words}] if (words := turn.prompt["content"]) else []
            shown.append({"id": turn.id, "role": "user", "parts": parts})
            if parts := [*_stored_parts(turn, pending if turn is turns[-1] else [])]:
                shown.append({"id": _answer_id(turn.id), "role": "assistant", "parts": parts})
    return json_response(shown)


async def _go_on(session: Session, message: UIMessage, stream: EventStream) -> Response:
    turns = await chat.turns_of(session)
    parts = {part.tool_call_id: part for part in message.parts if part.tool_call_id}
    if not turns or not (message.id == _answer_id(turns[-1].id) or turns[-1].calls & parts.keys()):
        raise Refusal("The chat has gone on elsewhere. Load its messages again.", 409, "stale")
    turn, answers = turns[-1], [a for part in parts.values() if (a := _answer_in(part))]
    is_current = await chat.settle(session, answers)
    steps = sum(part.type == "step-start" for part in message.parts)
    rounds = turn.rounds if is_current else min(steps, turn.rounds)
    return stream.of(session, turn.request_id, _Chunks(turn.id, rounds, answers, turn.calls))


def _answer_in(part: Part) -> chat.Answer | None:
    match part:
        case Part(state="approval-responded", approval=Approval(bool(approved), reason)):
            return chat.Answer(part.tool_call_id, approved, reason)
        case Part(state="output-available"):
            return chat.Answer(part.tool_call_id, result=part.output)
        case Part(state="output-error"):
            return chat.Answer(part.tool_call_id, error=part.error_text or "")
    return None


class _Chunks:
    """The page has the first `rounds` already, and in them the `calls` and its own `answers`."""

    headers: ClassVar[dict[str, str]] = {"x-vercel-ai-ui-message-stream": "v1"}
    trailer = b"data: [DONE]\n\n"

    def __init__(
        self,
        prompt_id: str,
        rounds: int = 0,
        answers: Iterable[chat.Answer] = (),
        calls: Iterable[str] = (),
    ) -> None:
        self._id, self._rounds, self._calls = _answer_id(prompt_id), rounds, {*calls}
        self._answers = {answer.call_id: answer for answer in answers}
        self._results: set[str] = set()
        self.used_ids: set[str] = set()
        """Some endpoints repeat an id. Such a call is shown only once the store has renamed it."""
        self._block: tuple[str, str] | None = None
        self._streaming: dict[str, str] = {}
        self._is_in_step = self._has_unstored = False
        self._reply: Reply[Any] | None = None

    def start(self) -> Iterator[Json]:
        yield {"type": "start", "messageId": self._id}
        for answer in self._answers.values():
            if (
                answer.call_id not in self._calls
            ):  # A sub-agent's, whose result the page never gets.
                output = "Allowed." if answer.allow else answer.result
                yield _outcome(answer.call_id, output, answer.error, answer.allow is False)

    def tell(self, events: list[Event]) -> Iterator[Json]:
        for event in chat.joined(events):
            if event.type == "done":
                self._reply = event.reply
            elif event.type == "tool_result":
                yield self._result(event)
            elif event.type in ("notice", "progress", "subagent", "output"):
                yield _data(event)
            elif event.round > self._rounds:
                yield from self._of_a_round(event)

    def end(self, pending: list[ToolCall]) -> Iterator[Json]:
        yield from self._close_parts()
        if (waiting := {call.call_id for call in pending}) - self._calls:
            for call_id in sorted(self._calls - self._results - waiting):
                yield _outcome(call_id, _STAND_IN, None, is_denied=False)
        for call in pending:
            yield _input(call.call_id, call.name, call.input, is_ours=False)
            if call.waits_for == "approval":
                ids = {"approvalId": call.call_id, "toolCallId": call.call_id}
                yield {"type": "tool-approval-request", **ids}
        if self._reply and not pending:
            yield from _sources(self._reply.messages)
        yield from self._close_step()
        reason = self._reply.stop_reason if self._reply else ""
        yield {"type": "finish", "finishReason": _FINISH_REASONS.get(reason, "other")}

    def fail(self, error: Json) -> Iterator[Json]:
        yield from self._close_step()
        if error["category"] == "cancelled":
            yield {"type": "abort"}
        else:
            yield {"type": "data-error", "data": error, "transient": True}
            yield {"type": "error", "errorText": error["message"]}

    def _of_a_round(self, event: Event) -> Iterator[Json]:
        match event.type:
            case "text" | "reasoning":
                if self._block != (block := (event.type, f"{event.round}-{event.block}")):
                    yield from self._close_block()
                    self._block, self._has_unstored = block, True
                    yield {"type": f"{event.type}-start", "id": block[1]}
                yield {"type": f"{event.type}-delta", "id": block[1], "delta": event.text}
            case "tool_input" if event.call_id and not (
                event.call_id in self._calls or event.call_id in self.used_ids
            ):
                call = {"toolCallId": event.call_id}
                if event.call_id not in self._streaming:
                    yield from self._close_block()
                    self._streaming[event.call_id], self._has_unstored = event.name, True
                    yield {"type": "tool-input-start", "toolName": event.name, **call}
                yield {"type": "tool-input-delta", "inputTextDelta": event.text, **call}
            case "tool_call":
                self._streaming.pop(event.call_id, None)
                self._calls.add(event.call_id)
                yield _input(event.call_id, event.name, event.input, is_ours=True)
            case "round_start":
                yield from self._close_step()
                self._is_in_step = True
                yield {"type": "start-step"}
            case "round_end":
                self._has_unstored = False
                yield from self._close_block()
            case "discard" if self._has_unstored:
                raise Refusal("The answer began anew. Rejoin it.", 503, "rejoin")

    def _result(self, event: ToolResultEvent) -> Json:
        output, error = _output(event.content), chat.result_text(event.content)
        self._results.add(event.call_id)
        own = self._answers.get(event.call_id)
        if own and own.allow is None and own.result != _STAND_IN:
            output = own.result  # The store has it as text.
        return _outcome(event.call_id, output, error if event.is_error else None, event.denied)

    def _close_block(self) -> Iterator[Json]:
        if self._block:
            yield {"type": f"{self._block[0]}-end", "id": self._block[1]}
        self._block = None

    def _close_parts(self) -> Iterator[Json]:
        yield from self._close_block()
        for call_id, name in self._streaming.items():
            call = _input(call_id, name, {}, is_ours=True)
            yield call | {"type": "tool-input-error", "errorText": "The call was not completed."}
        self._streaming = {}

    def _close_step(self) -> Iterator[Json]:
        yield from self._close_parts()
        if self._is_in_step:
            yield {"type": "finish-step"}
        self._is_in_step = False


def _answer_id(prompt_id: str) -> str:
    return f"{prompt_id}-answer"


def _data(event: Event) -> Json:
    if event.type == "output":
        return {"type": "data-output", "id": "output", "data": event.value}
    if event.type == "notice" and event.kind == "steering":
        return {"type": "data-steering", "data": event.details}
    return {"type": f"data-{event.type}", "data": chat.aside(event), "transient": True}


def _input(call_id: str, name: str, input: Json, *, is_ours: bool) -> Json:
    call = {"toolCallId": call_id, "toolName": name, "input": input, "providerExecuted": is_ours}
    return {"type": "tool-input-available", **call}


def _outcome(call_id: str, output: Any, error: str | None, is_denied: bool) -> Json:
    if is_denied:
        return {"type": "tool-output-denied", "toolCallId": call_id}
    call = {"toolCallId": call_id, "providerExecuted": True}
    if error is not None:
        return {"type": "tool-output-error", "errorText": error, **call}
    return {"type": "tool-output-available", "output": output, **call}


def _output(content: Any) -> Any:
    """A tool's data is stored as JSON text, and a page wants the data."""
    if isinstance(content, str) and content.startswith(("{", "[")):
        with suppress(ValueError):
            return clean(loads(content))
    return content


def _sources(messages: Iterable[Message]) -> Iterator[Json]:
    for number, source in enumerate(chat.sources(messages)):
        named = {"sourceId": f"source-{number}", "title": source["title"]}
        if source["url"]:
            yield {"type": "source-url", "url": source["url"], **named}
        else:
            yield {"type": "source-document", "mediaType": "application/octet-stream", **named}


def _file(file: Json) -> Json:
    url = file.get("url") or f"data:{file['media_type']};base64,{file['base64']}"
    named = {"filename": file["name"]} if file["name"] else {}
    return {"type": "file", "mediaType": file["media_type"], "url": url, **named}


def _stored_parts(turn: chat.Turn, pending: list[ToolCall]) -> Iterator[Json]:
    results, waiting = turn.results, {call.call_id: call for call in pending}
    has_sub_agent = bool(waiting.keys() - turn.calls)
    for message in turn.rest:
        metadata = message["metadata"]
        if message["role"] == "user":
            yield {"type": "data-steering", "data": {"text": message["content"]}}
        elif message["role"] == "assistant":
            yield {"type": "step-start"}
            said = {"reasoning": metadata.get("reasoning"), "text": message["content"]}
            yield from ({"type": k, "text": v, "state": "done"} for k, v in said.items() if v)
            for each in () if "partial" in metadata else metadata.get("tool_calls", ()):
                call = waiting.pop(each["id"], ToolCall(each["id"], each["name"], each["input"]))
                part = _stored_call(call, results.get(call.call_id))
                if has_sub_agent and part["state"] == "input-available" and not call.waits_for:
                    part |= {"state": "output-available", "output": _STAND_IN}
                yield part
    yield from (_stored_call(call, None) for call in waiting.values())
    if not pending:
        yield from _sources(turn.rest)


def _stored_call(call: ToolCall, result: Message | None) -> Json:
    part: Json = {"type": f"tool-{call.name}", "toolCallId": call.call_id, "input": call.input}
    part["providerExecuted"] = not call.waits_for
    if call.waits_for == "approval":
        return part | {"state": "approval-requested", "approval": {"id": call.call_id}}
    if not result:
        return part | {"state": "input-available"}
    if result["metadata"].get("denied"):
        return part | {
            "state": "output-denied",
            "approval": {"id": call.call_id, "approved": False},
        }
    if result["metadata"]["is_error"]:
        return part | {"state": "output-error", "errorText": chat.result_text(result["content"])}
    return part | {"state": "output-available", "output": _output(result["content"])}
