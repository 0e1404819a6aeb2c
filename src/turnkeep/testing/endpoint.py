"""The scripted endpoint. It checks each request as the API would, then plays the next script."""

import json
import selectors
import socket
import threading
from collections import deque
from collections.abc import Callable, Iterable
from contextlib import suppress
from copy import deepcopy
from dataclasses import dataclass, field
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from typing import TYPE_CHECKING, Any, Self

from turnkeep.testing import signing
from turnkeep.testing.prompt_cache import PromptCache
from turnkeep.testing.replay import Replay
from turnkeep.testing.rules import Refusal, check_request, rules_for
from turnkeep.testing.script import Raw, Script, frame, stream_events
from turnkeep.util.jsonio import Json

if TYPE_CHECKING:
    from turnkeep import Session

_OVERLOADED = {"type": "error", "error": {"type": "overloaded_error", "message": "Overloaded"}}


@dataclass
class Request:
    method: str
    path: str
    headers: dict[str, str]
    """By lower-case name."""
    data: bytes
    body: Any = None
    waiting: threading.Event = field(default_factory=threading.Event)
    """Set once the server is stalling, or holding back its headers."""
    hung_up: threading.Event = field(default_factory=threading.Event)
    """Set if the client closed the connection before the response was over."""

    @property
    def betas(self) -> list[str]:
        return [each.strip() for each in self.headers.get("anthropic-beta", "").split(",")]


class _Server(ThreadingHTTPServer):
    request_queue_size = 2048

    def __init__(self, endpoint: "ScriptedEndpoint") -> None:
        super().__init__(("127.0.0.1", 0), _Handler)
        self.endpoint = endpoint
        self.connections: set[socket.socket] = set()

    def stop(self) -> None:
        self.shutdown()
        self.server_close()
        for connection in list(self.connections):
            with suppress(OSError):
                connection.shutdown(socket.SHUT_RDWR)


class _Handler(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True
    server: _Server

    def handle(self) -> None:
        self.server.connections.add(self.connection)
        with suppress(OSError):
            super().handle()
        self.server.connections.discard(self.connection)

    def log_message(self, format: str, *args: Any) -> None:
        pass

    def do_POST(self) -> None:
        length = int(self.headers.get("content-length", 0))
        if len(data := self.rfile.read(length)) < length:
            raise ConnectionResetError
        headers = {name.lower(): value for name, value in self.headers.items()}
        request = Request(self.command, self.path, headers, data)
        with suppress(ValueError):
            request.body = json.loads(data)
        try:
            self._respond(request)
        except OSError:  # It is also a responder's way to drop the connection.
            request.hung_up.set()
            raise
        except Exception as error:  # In this thread, the test would never hear of it.
            words = f"The test's script or responder raised {error!r}"
            self._send_raw(Raw.error(500, "api_error", words, {"x-should-retry": "false"}))

    do_GET = do_DELETE = do_POST

    def _respond(self, request: Request) -> None:
        match answer := self.server.endpoint._answer(request):
            case Raw():
                self._send_raw(answer)
            case Script():
                self._play(answer, request)
            case _:
                raise TypeError(f"an answer is a Script or a Raw, not a {type(answer).__name__}")

    def _send_raw(self, raw: Raw) -> None:
        data = raw.data()
        headers = {"content-length": str(len(data)), **raw.headers}
        self._send_head(raw.status, raw.content_type, headers)
        self.wfile.write(data)

    def _send_head(self, status: int, content_type: str, headers: dict[str, str]) -> None:
        self.send_response(status)
        request_id = f"req_{len(self.server.endpoint.requests)}"
        usual = {"content-type": content_type, "request-id": request_id}
        for name, value in (usual | headers).items():
            self.send_header(name, value)
        self.end_headers()

    def _play(self, script: Script, request: Request) -> None:
        message = self.server.endpoint.response(script, request)
        cache = self.server.endpoint.cache
        if lookup := cache and cache.look_up(request.body):
            message["usage"] = message.get("usage", {"output_tokens": 0}) | lookup.usage
        data = Raw(message).data()  # Before the headers, while a mistake can still be told.
        if script.header_delay:
            self._wait(request, script.header_delay)
        if cache and lookup:
            cache.begin(lookup)
        if request.body.get("stream"):
            self._play_stream(script, message, request)
        else:
            self._play_whole(script, data, request)

    def _play_stream(self, script: Script, message: Json, request: Request) -> None:
        self._send_head(200, "text/event-stream", {"transfer-encoding": "chunked"})
        events, at = self.server.endpoint.events(script, message), script.at
        if script.fault and isinstance(at, int) and at < 0:
            at += len(events := list(events))
        for number, event in enumerate(events):
            kind = delta.get("type") if isinstance(delta := event.get("delta"), dict) else None
            if script.fault and at in (number, event["type"], kind):
                self._strike(script, request)
                break
            if script.delta_delay and event["type"].endswith(("block_delta", ".delta")):
                self._wait(request, script.delta_delay)
            self._send_chunk(frame(event))
        self._send_chunk(b"")

    def _play_whole(self, script: Script, data: bytes, request: Request) -> None:
        if script.fault == "error":
            return self._send_raw(Raw(_OVERLOADED, 529))
        if script.fault in ("stall", "drop"):
            self._strike(script, request)
        return self._send_raw(Raw(data[: len(data) // 2] if script.fault else data))

    def _strike(self, script: Script, request: Request) -> None:
        match script.fault:
            case "stall":
                self._wait(request, None)
            case "drop":
                raise ConnectionAbortedError
            case "error":
                self._send_chunk(frame(_OVERLOADED))
            case "bad_frame":
                self._send_chunk(b'event: content_block_delta\ndata: {"type": \n\n')

    def _send_chunk(self, data: bytes) -> None:
        self.wfile.write(b"%x\r\n%b\r\n" % (len(data), data))

    def _wait(self, request: Request, seconds: float | None) -> None:
        """A client sends nothing while it waits, so anything to read means that it hung up."""
        request.waiting.set()
        with selectors.DefaultSelector() as selector:
            selector.register(self.connection, selectors.EVENT_READ)
            if selector.select(seconds):
                raise ConnectionResetError


class ScriptedEndpoint:
    """Use it in a `with` block. With `checks=False` it takes any request, as lax servers do.

    For another protocol, override `path`, `config`, `check`, `response`, `events` and `sent`.
    """

    path = "/v1/messages"

    def __init__(
        self, *, model: str = "claude-sonnet-5-6", checks: bool = True, signer: str = "claude"
    ) -> None:
        self.model = model
        self.checks = checks
        self.cautious = False
        """See `check_request`."""
        self.profile = "anthropic"
        """Whose rules it keeps: also `bedrock-mantle`, `foundry` or `deepseek`."""
        self.api_key: str | None = None
        """If set, a request with any other key gets a 401."""
        self.context_window: int | None = None
        """If set, a prompt of more tokens, at four bytes each, is refused as too long."""
        self.cache: PromptCache | None = None
        """If set, it gives the input counts of each reply's usage."""
        self.signer = signer
        """Endpoints with the same signer accept each other's thinking."""
        self.models: list[Json] = [{"type": "model", "id": model}]
        self.requests: list[Request] = []
        """The requests for messages."""
        self.other_requests: list[Request] = []
        self.refusals: list[str] = []
        """Why each request that broke a rule was refused."""
        self.routes: dict[str, Callable[[Request], Raw]] = {"/v1/models": self._list_models}
        """Answers for other paths. A path that ends in a slash covers all below it."""
        self.responder: Callable[[Request], Script | Raw] | None = None
        """Answers once the queue of scripts is empty."""
        self._queue: deque[Script | Raw] = deque()
        self._arrived = threading.Condition()
        self._server = _Server(self)

    @property
    def url(self) -> str:
        return f"http://127.0.0.1:{self._server.server_port}"

    @property
    def config(self) -> Json:
        """Settings for an Agent that takes this server for Claude."""
        return {
            "base_url": self.url,
            "api_key": self.api_key or "sk-test-not-a-real-key",
            "model": self.model,
            "profile": self.profile,
        }

    @property
    def bodies(self) -> list[Json]:
        return [request.body for request in self.requests]

    def reply(self, *blocks: Json | str, **options: Any) -> Self:
        """Queue a reply. The options are those of `Script`."""
        return self.play(Script(blocks, **options))

    def fail(
        self, status: int, kind: str = "api_error", message: str = "Failed", **headers: str
    ) -> Self:
        """Queue an error. Headers are keywords, such as `retry_after="0"`."""
        named = {name.replace("_", "-"): value for name, value in headers.items()}
        return self.play(Raw.error(status, kind, message, named))

    def play(self, *scripts: Script | Raw) -> Self:
        """Queue replies. Once the queue is empty `responder` answers, or else a 404."""
        self._queue.extend(scripts)
        return self

    def replay(self, session: "Session") -> Replay:
        """Queue the replies of a stored conversation."""
        replay = Replay(session, as_stored=self.path == ScriptedEndpoint.path)
        self.play(*replay.scripts)
        return replay

    def wait_for_request(self, number: int = 1, timeout: float = 60) -> Request:
        """The request with this number, from 1, as soon as it has arrived."""
        with self._arrived:
            if not self._arrived.wait_for(lambda: len(self.requests) >= number, timeout):
                raise TimeoutError(f"Request {number} did not arrive.")
            return self.requests[number - 1]

    def check(self, request: Request) -> None:
        """Raise `Refusal` for a request that the API would refuse."""
        body, version = request.body, request.headers.get("anthropic-version", "")
        check_request(
            body, version=version, betas=request.betas, cautious=self.cautious, profile=self.profile
        )
        if self.profile != "deepseek":
            signing.verify(body, self.signer, checks_prefix=rules_for(body["model"]).checks_prefix)

    def response(self, script: Script, request: Request) -> Json:
        """The body of the ordinary reply that a script stands for."""
        message = script.message(request.body["model"])
        signing.sign(request.body, message["content"], self.signer)
        return message

    def events(self, script: Script, response: Json) -> Iterable[Json]:
        """The same reply as a stream. Each event has a `type`."""
        return stream_events(response, script.cut)

    def sent(self, request: Request) -> list[Any]:
        """The parts of a request's conversation, which the next request must begin with."""
        return [
            {key: value for key, value in block.items() if key != "cache_control"}
            for message in request.body["messages"]
            for block in message["content"]
        ]

    def __enter__(self) -> Self:
        threading.Thread(target=self._server.serve_forever, args=(0.01,), daemon=True).start()
        return self

    def __exit__(self, *_: object) -> None:
        self._server.stop()

    def _answer(self, request: Request) -> Script | Raw:
        path = request.path.partition("?")[0]
        with self._arrived:
            (self.requests if path == self.path else self.other_requests).append(request)
            self._arrived.notify_all()
        keys = request.headers.get("x-api-key"), request.headers.get("authorization", "")[7:]
        if self.api_key and self.api_key not in keys:
            return Raw.error(401, "authentication_error", "The key is not valid.")
        if path != self.path:
            return self._route(path, request)
        if self.context_window and (tokens := len(request.data) // 4) > self.context_window:
            words = f"prompt is too long: {tokens} tokens > {self.context_window} maximum"
            return Raw.error(400, "invalid_request_error", words)
        try:
            if self.checks:
                self.check(request)
        except Refusal as refusal:
            self.refusals.append(str(refusal))
            return Raw.error(400, "invalid_request_error", str(refusal))
        with suppress(IndexError):
            return self._queue.popleft()
        if self.responder:
            return self.responder(request)
        return Raw.error(404, "not_found_error", "The script has no more replies.")

    def _route(self, path: str, request: Request) -> Raw:
        for known, answer in self.routes.items():
            if known == path or (known.endswith("/") and path.startswith(known)):
                return answer(request)
        return Raw.error(404, "not_found_error", "Not found")

    def _list_models(self, request: Request) -> Raw:
        models = deepcopy(self.models)
        if "compact-2026-09-04" not in request.betas:
            for model in models:
                if isinstance(model.get("capabilities"), dict):
                    model["capabilities"].pop("compaction", None)
        return Raw({"data": models, "has_more": False})
