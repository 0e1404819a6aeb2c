"""What the protocols share: a session as turns, and what a client may do to one."""

import asyncio
import base64
import binascii
import os
from collections.abc import Iterable, Iterator
from contextlib import suppress
from dataclasses import dataclass, field, replace
from itertools import groupby
from typing import Any
from urllib.parse import unquote_to_bytes

from turnkeep import Attachment, ConfigError, Event, Message, Session, ToolCall, ToolError
from turnkeep.server.client import Client, refused_as
from turnkeep.server.errors import Refusal, public_event
from turnkeep.util.jsonio import Json

_STOP_SECONDS = 10


def request_id_for(message_id: str, unique: str | None = None) -> str:
    """The client's id of a prompt is stored as the end of its turn's request id."""
    return f"{unique or os.urandom(8).hex()}:{message_id}"


def message_id_in(request_id: str) -> str:
    return request_id.partition(":")[2] or request_id


@dataclass(slots=True)
class Turn:
    prompt: Message
    rest: list[Message] = field(default_factory=list)

    @property
    def request_id(self) -> str | None:
        """None for a prompt that was imported."""
        return self.prompt["metadata"].get("request_id")

    @property
    def id(self) -> str:
        return message_id_in(self.request_id or self.prompt["metadata"]["entry"])

    @property
    def rounds(self) -> int:
        return sum(m["role"] == "assistant" and "partial" not in m["metadata"] for m in self.rest)

    @property
    def calls(self) -> set[str]:
        return {call["id"] for m in self.rest for call in m["metadata"].get("tool_calls", ())}

    @property
    def results(self) -> dict[str, Message]:
        return {m["metadata"]["tool_call_id"]: m for m in self.rest if m["role"] == "tool"}


async def turns_of(session: Session) -> list[Turn]:
    """Without what is for the model alone: instructions and nudges."""
    turns: list[Turn] = []
    for message in await session.amessages():
        if message["role"] == "system" or message["metadata"].get("nudge"):
            continue
        if message["role"] == "user" and not message["metadata"].get("steering"):
            turns.append(Turn(message))
        elif turns:
            turns[-1].rest.append(message)
    return turns


async def current(session: Session) -> str | None:
    """The request id of the turn that runs, or is next. A paused one holds up the rest."""
    unfinished = await session.aunfinished()
    return unfinished[0] if unfinished and await session.astatus() != "waiting" else None


async def files_of(session: Session, prompt: Message) -> list[Json]:
    """Its assets, each with its bytes in `base64` or else a `url`."""
    files: list[Json] = []
    for asset in prompt["metadata"].get("attachments", ()):
        known = {**asset, "media_type": asset["media_type"] or "application/octet-stream"}
        if asset.get("url"):
            files.append(known)
            continue
        with suppress(ConfigError):  # It was uploaded to the endpoint.
            data = await session.assets.aread(asset["id"])
            files.append(known | {"base64": base64.b64encode(data).decode()})
    return files


def attachment(client: Client, url: str, name: str | None = None) -> Attachment:
    """A model's server may be able to reach what its users must not, so a link needs leave."""
    head, _, data = url.partition(",")
    if head.lower().startswith("data:"):
        try:
            is_base64 = head.lower().endswith(";base64")
            content = base64.b64decode(data, validate=True) if is_base64 else unquote_to_bytes(data)
        except (binascii.Error, ValueError):
            raise Refusal("An attachment's data is not valid base64.") from None
        return Attachment(name, content)
    if not url.lower().startswith(("http://", "https://")):
        raise Refusal("An attachment is a data: URL. A client can name no file.")
    client.require("urls")
    return Attachment(name, url=url)


@dataclass(slots=True)
class Prompt:
    text: str
    attachments: list[Attachment]
    options: Json

    def __post_init__(self) -> None:
        if not (self.text.strip() or self.attachments):
            raise Refusal("The prompt is empty.")

    async def submit(self, session: Session, request_id: str | None, key: str | None) -> str:
        with refused_as(
            "The prompt was refused: an attachment, a tool or a setting is not one that the model "
            "takes, or this id was used for another prompt."
        ):
            return await session.asubmit(
                self.text,
                attachments=self.attachments,
                request_id=request_id,
                idempotency_key=key,
                **self.options,
            )


@dataclass(slots=True)
class Answer:
    """What a client says of a pending call: a decision if `allow` is set, and else its result."""

    call_id: str
    allow: bool | None = None
    reason: str | None = None
    input: Json | None = None
    result: Any = None
    error: str | None = None

    def fits(self, call: ToolCall) -> bool:
        """Any call may be denied."""
        wanted = "result" if self.allow is None else "approval"
        return call.call_id == self.call_id and (self.allow is False or call.waits_for == wanted)

    async def store(self, session: Session) -> None:
        with refused_as("The call is no longer pending, or it does not take that input."):
            if self.allow is not None:
                await session.adecide(self.call_id, self.allow, self.reason, self.input)
            elif self.error is not None:
                await session.aanswer(self.call_id, ToolError(self.error or "The tool failed."))
            else:
                await session.aanswer(self.call_id, self.result)


async def settle(session: Session, answers: Iterable[Answer]) -> list[Answer]:
    """Stores those that something waits for. A client sends its old ones along for ever."""
    pending = {call.call_id: call for call in await session.apending()}
    due = {a.call_id: a for a in answers if a.call_id in pending and a.fits(pending[a.call_id])}
    for answer in due.values():
        await answer.store(session)
    return [*due.values()]


async def stop(session: Session) -> bool:
    """Cancel, and wait until the writer has let go, wherever it is."""
    if was_any := await session.acancel():
        with suppress(TimeoutError):
            async with asyncio.timeout(_STOP_SECONDS):
                while await session.astatus() == "running":
                    await asyncio.sleep(0.02)
    return was_any


async def drop_from(session: Session, message_id: str) -> None:
    """For an edit or a regeneration. What is dropped stays in the store, off the branch."""
    unfinished = [*map(message_id_in, await session.aunfinished())]
    ids = [turn.id for turn in await turns_of(session)]
    if unfinished and message_id in (*ids, *unfinished):
        await stop(session)
        ids = [turn.id for turn in await turns_of(session)]
    if message_id in ids:
        await session.arewind(ids.index(message_id))


def joined(events: list[Event]) -> Iterator[Event]:
    """With deltas that arrived together as one. Other followers have the same objects."""
    if len(events) == 1:
        yield events[0]
        return
    for key, run in groupby(events, _place):
        if key:
            deltas: list[Any] = [*run]
            yield replace(deltas[0], text="".join([each.text for each in deltas]))
        else:
            yield from run


def _place(event: Event) -> object:
    if event.type == "text" or event.type == "reasoning":
        return event.type, event.round, event.block
    return (event.call_id, event.round) if event.type == "tool_input" else None


def aside(event: Event) -> Json:
    """An event for which a protocol has no word of its own."""
    return {key: value for key, value in public_event(event.to_dict()).items() if key != "type"}


def sources(messages: Iterable[Message]) -> list[Json]:
    """Each thing that they cite, once."""
    cited = (each for message in messages for each in message["metadata"].get("citations", ()))
    places = dict.fromkeys((each.get("url"), each.get("title")) for each in cited)
    return [{"url": url, "title": title or url or "Document"} for url, title in places]


def result_text(content: Any) -> str:
    if isinstance(content, str):
        return content
    return "\n".join(part.get("text") or f"[{part.get('type')}]" for part in content)
