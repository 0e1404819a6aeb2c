"""One authenticated request: whose it is, what it sent, and the sessions that it may reach."""

import asyncio
import hashlib
from collections.abc import Collection, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any, TypeVar

import msgspec
from starlette.requests import Request
from starlette.responses import Response

from turnkeep import Agent, ConfigError, Session
from turnkeep.server.errors import Refusal, log
from turnkeep.server.streams import encode
from turnkeep.util.jsonio import Json, clean, loads
from turnkeep.util.limits import MIB

T = TypeVar("T")

MAX_ID_LENGTH = 128
_PARSED_IN_A_THREAD = MIB // 4


def stored_id(owner: str, id: str) -> str:
    """The id under which the store keeps the session that this owner's client calls `id`."""
    return f"{digest(owner)}:{id}"


def digest(text: str) -> str:
    return hashlib.sha256(text.encode()).hexdigest()[:32]


def checked_id(id: str, what: str) -> str:
    if 0 < len(id) <= MAX_ID_LENGTH and id.isprintable() and "/" not in id:
        return id
    raise Refusal(f"{what} has 1 to {MAX_ID_LENGTH} printable characters, and no slash.")


def json_response(value: Any, status: int = 200) -> Response:
    return Response(encode(value), status, {"cache-control": "no-store"}, "application/json")


@contextmanager
def refused_as(words: str) -> Iterator[None]:
    """A ConfigError here is the client's doing, but its words are for the program's author."""
    try:
        yield
    except ConfigError as error:
        log.warning("A request was refused. %s", error)
        raise Refusal(words) from None


def as_shape(value: Any, shape: type[T]) -> T:
    try:
        return msgspec.convert(value, shape)
    except msgspec.ValidationError as error:
        raise Refusal(f"The body is not as this route takes it: {str(error)[:300]}.") from None


@dataclass(frozen=True, slots=True)
class Client:
    request: Request
    owner: str
    agent: Agent
    may_set: Collection[str]
    max_body_bytes: int

    async def session(self, id: str | None = None, *, create: bool = False) -> Session:
        """By default the one that the path names."""
        id = checked_id(self.request.path_params["id"] if id is None else id, "A session's id")
        return await self.agent.asession(stored_id(self.owner, id), create=create, owner=self.owner)

    async def body(self, shape: type[T]) -> T:
        data, announced = bytearray(), int(self.request.headers.get("content-length", 0))
        if announced <= self.max_body_bytes:
            async for piece in self.request.stream():
                data += piece
                if len(data) > self.max_body_bytes:
                    break
        if max(announced, len(data)) > self.max_body_bytes:
            limit = f"{self.max_body_bytes / MIB:g} MiB"
            raise Refusal(f"The body is over {limit}. Send less.", 413, "too_large")
        if len(data) > _PARSED_IN_A_THREAD:
            return await asyncio.to_thread(_parsed, bytes(data), shape)
        return _parsed(bytes(data), shape)

    def require(self, name: str) -> None:
        if name not in self.may_set:
            raise Refusal(
                f"A client may not set {name[:100]!r} here. The server's program can allow that "
                "with client_may_set."
            )

    def settings(self, given: Json) -> Json:
        for name in given:
            self.require(name)
        if misplaced := given.keys() & {"tools", "urls"}:
            raise Refusal(f"{misplaced.pop()} is no setting.")
        return given


def _parsed(data: bytes, shape: type[T]) -> T:
    try:
        value = clean(loads(data))
    except ValueError as error:
        raise Refusal(f"The body cannot be read as JSON: {error}.") from None
    return as_shape(value, shape)
