"""HTTP on loopback: taking in a request, and sending a script with its delays and its fault."""

import json
import selectors
import socket
import threading
from contextlib import suppress
from dataclasses import dataclass, field
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from typing import Any, Protocol

from turnkeep.testing.prompt_cache import PromptCache
from turnkeep.testing.script import Raw, Script, frame
from turnkeep.util.jsonio import Json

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


class Endpoint(Protocol):
    cache: PromptCache | None
    requests: list[Request]

    def _answer(self, request: Request) -> Script | Raw: ...
    def response(self, script: Script, request: Request) -> Json: ...
    def events(self, script: Script, response: Json) -> list[Json]: ...


class Server(ThreadingHTTPServer):
    request_queue_size = 2048

    def __init__(self, endpoint: Endpoint) -> None:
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
    server: Server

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
        events = self.server.endpoint.events(script, message)
        for number, event in enumerate(events):
            names = [number, number - len(events), event["type"]]
            if isinstance(delta := event.get("delta"), dict):
                names.append(delta.get("type"))
            if script.fault and script.at in names:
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
