"""The routes under /sessions, which give turnkeep's own events and messages."""

from collections.abc import Iterable
from contextlib import aclosing
from dataclasses import asdict
from typing import Any, ClassVar, cast

from msgspec import UNSET, Struct
from starlette.responses import Response

from turnkeep import Event, Session, SessionInfo, ToolCall
from turnkeep.server import chat
from turnkeep.server.client import Client, checked_id, json_response, refused_as, stored_id
from turnkeep.server.errors import Refusal, public_event, public_message
from turnkeep.server.streams import EventStream
from turnkeep.util.jsonio import Json

_MAX_PAGE = 1000


class File(Struct, forbid_unknown_fields=True):
    url: str
    name: str | None = None


class NewTurn(Struct, forbid_unknown_fields=True):
    prompt: str
    attachments: list[File] = []
    idempotency_key: str | None = None
    settings: Json = {}


class Steering(Struct, forbid_unknown_fields=True):
    text: str


class CallAnswer(Struct, forbid_unknown_fields=True):
    allow: bool | None = None
    reason: str | None = None
    input: Json | None = None
    result: Any = UNSET
    error: str | None = None


async def submit(client: Client, body: NewTurn) -> Response:
    """Stores a turn for a worker, and gives its request_id."""
    files = [chat.attachment(client, each.url, each.name) for each in body.attachments]
    prompt = chat.Prompt(body.prompt, files, client.settings(body.settings))
    key = body.idempotency_key or client.request.headers.get("idempotency-key")
    request_id = await prompt.submit(await client.session(create=True), None, key)
    return json_response({"request_id": request_id}, 202)


async def events(client: Client, stream: EventStream) -> Response:
    """A turn's events from its start. 204 if there is nothing to follow."""
    session = await client.session()
    if request_id := client.request.query_params.get("request_id"):
        is_known = await _is_known(session, request_id)
    else:
        is_known = bool(request_id := await chat.current(session))
    return stream.of(session, request_id, _Events()) if is_known else Response(status_code=204)


async def sessions(client: Client) -> Response:
    """The owner's sessions, the one last used first."""
    given, prefix = client.request.query_params, stored_id(client.owner, "")
    limit = given.get("limit", "100")
    if not (limit.isdecimal() and len(limit) < 5 and 0 < int(limit) <= _MAX_PAGE):
        raise Refusal(f"limit is a number from 1 to {_MAX_PAGE}.")
    filters = {name: given[name] for name in ("query", "status") if name in given}
    after = prefix + checked_id(given["after"], "after") if "after" in given else None
    found: list[SessionInfo] = []
    while room := int(limit) - len(found):
        with refused_as("There is no such status, or the query is too long."):
            page = await client.agent.sessions.alist(
                owner=client.owner, limit=room, after=after, **filters
            )
        # The program may keep other sessions for this owner, which no route can reach.
        found += [info for info in page if info["id"].startswith(prefix)]
        if len(page) < room:
            break
        after = page[-1]["id"]
    return json_response([*map(_shown, found)])


async def show(client: Client) -> Response:
    """One session, with its status, messages and pending calls."""
    session = await client.session()
    info = await client.agent.sessions.aget(session.id or "")
    messages = [public_message(cast(Json, each)) for each in await session.amessages()]
    pending = [*map(asdict, await session.apending())]
    return json_response(_shown(info) | {"messages": messages, "pending": pending})


async def delete(client: Client) -> Response:
    """Cancels what it runs, and removes it."""
    await chat.stop(session := await client.session())
    await client.agent.sessions.adelete(session.id or "", owner=client.owner)
    return Response(status_code=204)


async def cancel(client: Client) -> Response:
    """Stops whatever runs, is queued or is paused."""
    return json_response({"cancelled": await chat.stop(await client.session())})


async def steer(client: Client, body: Steering) -> Response:
    """Gives words to the running turn."""
    session = await client.session()
    with refused_as("Steering is a text of up to 1 MiB that is not empty."):
        return json_response({"steered": await session.asteer(body.text)})


async def answer(client: Client, body: CallAnswer) -> Response:
    """Allows or denies a pending call, or gives its result."""
    if (body.allow is not None) + (body.result is not UNSET) + (body.error is not None) != 1:
        raise Refusal("Give one of allow, result and error.")
    call_id = client.request.path_params["call_id"]
    given = chat.Answer(call_id, body.allow, body.reason, body.input, body.result, body.error)
    if not await chat.settle(await client.session(), [given]):
        what = "a result" if body.allow is None else "a decision"
        raise Refusal(f"No call with this id waits for {what}.", 409, "not_pending")
    return json_response({"call_id": call_id})


class _Events:
    headers: ClassVar[dict[str, str]] = {}
    trailer = b""

    def start(self) -> Iterable[Json]:
        return ()

    def tell(self, events: list[Event]) -> Iterable[Json]:
        return [public_event(event.to_dict()) for event in events]

    def end(self, pending: list[ToolCall]) -> Iterable[Json]:
        return ()

    def fail(self, error: Json) -> Iterable[Json]:
        return [{"type": "error", **error}]


async def _is_known(session: Session, request_id: str) -> bool:
    """A turn that is queued has no event yet, and one that is over gives its first at once."""
    if not request_id.isprintable():
        return False
    if request_id in await session.aunfinished():
        return True
    try:
        async with aclosing(session.afollow(request_id)) as events:
            return await anext(events, None) is not None
    except Exception:  # The stream tells of it.
        return True


def _shown(info: SessionInfo) -> Json:
    shown = {key: value for key, value in info.items() if key not in ("owner", "folder")}
    return shown | {"id": info["id"].partition(":")[2]}
