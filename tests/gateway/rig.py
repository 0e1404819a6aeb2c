"""A scripted chat-completions server, and a gateway in front of it, both on loopback sockets."""

import json
import select
import socket
import threading
from collections import deque
from contextlib import contextmanager
from dataclasses import dataclass, field
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import anthropic
import httpx2
import uvicorn

from turnkeep.core.listening import listen
from turnkeep.gateway import server, settings

KEY = "client-key-for-tests"
UPSTREAM_KEY = "upstream-key-for-tests"
HEADERS = {"x-api-key": KEY, "anthropic-version": "2026-10-21"}
PATIENCE = 60
WEATHER = {
    "name": "get_weather",
    "description": "Weather in a city.",
    "input_schema": {"type": "object", "properties": {"city": {"type": "string"}}},
}
IMAGE = {"type": "image", "source": {"type": "base64", "media_type": "image/png", "data": "AAAA"}}
DONE = b"data: [DONE]\n\n"
DROP = object()
"""A step that closes the connection in the middle of the body."""
HOLD = object()
"""A step that waits for the gateway to hang up."""


def delta(**fields):
    return {"choices": [{"index": 0, "delta": fields, "finish_reason": None}]}


def call(arguments, name="get_weather", id="call_1", index=0):
    function = {"name": name, "arguments": arguments}
    return delta(tool_calls=[{"index": index, "id": id, "function": function}])


def more(arguments, index=0):
    return delta(tool_calls=[{"index": index, "function": {"arguments": arguments}}])


def finish(reason="stop", **fields):
    return {"choices": [{"index": 0, "delta": {}, "finish_reason": reason, **fields}]}


def user(*blocks):
    return _message("user", blocks)


def assistant(*blocks):
    return _message("assistant", blocks)


def _message(role, blocks):
    content = [{"type": "text", "text": b} if isinstance(b, str) else b for b in blocks]
    return {"role": role, "content": content}


def system(content, **fields):
    return {"role": "system", "content": content, **fields}


def thinking(text="Hm.", signature=""):
    return {"type": "thinking", "thinking": text, "signature": signature}


def tool_use(id="call_1"):
    return {"type": "tool_use", "id": id, "name": "get_weather", "input": {"city": "Paris"}}


def tool_result(content="18 °C", id="call_1", **fields):
    return {"type": "tool_result", "tool_use_id": id, "content": content, **fields}


def request(**fields):
    return {"model": "scripted", "max_tokens": 256, "messages": [user("Hello")], **fields}


@dataclass
class Script:
    """Steps are chunks, raw bytes, events to wait for, DROP or HOLD."""

    steps: object
    status: int = 200
    headers: dict = field(default_factory=lambda: {"content-type": "text/event-stream"})
    before_headers: object = None


def whole(body, status=200, **headers):
    data = body if isinstance(body, bytes) else json.dumps(body).encode()
    return Script([data], status, {"content-type": "application/json", **headers})


class _Handler(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True

    def do_POST(self):
        upstream = self.server
        body = self.rfile.read(int(self.headers.get("content-length", 0)))
        self.hung_up = upstream.hung_up  # This test's, though the handler may outlive it.
        if self.path.endswith("/chat/completions"):
            upstream.bodies.append(json.loads(body))
            upstream.heads.append((self.path, self.headers, self.client_address))
            script = upstream.scripts.popleft() if upstream.scripts else upstream.usual
            script = script(upstream.bodies[-1]) if callable(script) else script
            upstream.asked.set()
        else:
            upstream.looked_up.append(self.path)
            page = upstream.pages.get(self.path)
            script = whole(page, 404 if page is None else 200)
        self.close_connection = True
        try:
            if script.before_headers and not self._take(script.before_headers):
                return
            self.send_response(script.status)
            for name, value in (script.headers | {"transfer-encoding": "chunked"}).items():
                self.send_header(name, value)
            self.end_headers()
            if all(map(self._take, script.steps)):
                self.wfile.write(b"0\r\n\r\n")
                self.close_connection = False
        except OSError:  # It had hung up before the script came to wait for that.
            self.hung_up.set()

    do_GET = do_POST

    def _take(self, step):
        if step is HOLD and select.select([self.connection], [], [], PATIENCE)[0]:
            self.hung_up.set()
        if step is HOLD or step is DROP:
            return False
        if isinstance(step, threading.Event):
            return step.wait(PATIENCE)
        data = step if isinstance(step, bytes) else b"data: %b\n\n" % json.dumps(step).encode()
        self.wfile.write(b"%x\r\n%b\r\n" % (len(data), data))
        return True

    def log_message(self, *_):
        pass


class Upstream(ThreadingHTTPServer):
    request_queue_size = 128
    usual = Script([delta(content="Hello."), finish(), DONE])

    def __init__(self):
        super().__init__(("127.0.0.1", 0), _Handler)
        self.url = f"http://127.0.0.1:{self.server_port}/v1"
        self.reset()
        threading.Thread(target=self.serve_forever, args=(0.02,), daemon=True).start()

    def __exit__(self, *_):
        self.shutdown()
        self.server_close()

    def handle_error(self, *_):
        """The gateway resets the connections that it gives up."""

    def reset(self):
        self.scripts, self.bodies, self.heads = deque(), [], []
        self.pages, self.looked_up = {}, []
        self.asked, self.hung_up = threading.Event(), threading.Event()

    def stream(self, *steps, **options):
        self.scripts.append(Script(steps, **options))

    def answer(self, body, status=200, **headers):
        self.scripts.append(whole(body, status, **headers))

    def lists(self, **fields):
        self.pages["/v1/models"] = {"data": [{"id": "scripted", **fields}]}

    @property
    def messages(self):
        return self.bodies[-1]["messages"]


class Client:
    def __init__(self, url):
        self.url = url
        self.http = httpx2.Client(base_url=url, headers=HEADERS, timeout=PATIENCE, trust_env=False)
        self.sdk = anthropic.Anthropic(
            base_url=url, api_key=KEY, max_retries=0, timeout=PATIENCE, http_client=self.http
        )

    def post(self, **fields):
        return self.http.post("/v1/messages", content=json.dumps(request(**fields)))

    def refusal(self, **fields):
        response = self.post(**fields)
        assert response.status_code == 400, response.text
        assert response.json()["error"]["type"] == "invalid_request_error"
        return response.json()["error"]["message"]

    @contextmanager
    def listen(self, **fields):
        with self.http.stream("POST", "/v1/messages", json=request(stream=True, **fields)) as reply:
            assert reply.status_code == 200, reply.read()
            yield (event.json() for event in httpx2.EventSource(reply))

    def events(self, **fields):
        with self.listen(**fields) as events:
            return list(events)

    def message(self, streaming, **fields):
        """Through the official SDK, and its accumulator when streamed."""
        if not streaming:
            return self.sdk.messages.create(**request(**fields))
        with self.sdk.messages.stream(**request(**fields)) as stream:
            return stream.get_final_message()

    def open_socket(self, body, **headers):
        """A request on a bare socket, for clients that misbehave."""
        data = body if isinstance(body, bytes) else json.dumps(body).encode()
        lines = {"host": "gateway", "content-length": len(data), **HEADERS, **headers}
        head = "".join(f"{name}: {value}\r\n" for name, value in lines.items())
        connection = socket.create_connection(("127.0.0.1", self.http.base_url.port), PATIENCE)
        connection.sendall(f"POST /v1/messages HTTP/1.1\r\n{head}\r\n".encode() + data)
        return connection


def blocks(message):
    return [block.model_dump(exclude_none=True) for block in message.content]


def named(response):
    return set(filter(None, response.headers.get("x-turnkeep-dropped", "").split(", ")))


@contextmanager
def running(**flags):
    loaded = settings.load({"key": KEY, "port": 0, "drain_seconds": 1, **flags})
    with listen(loaded.options.host, loaded.options.port) as listener:
        gateway = uvicorn.Server(server.configure(loaded))
        client = Client(f"http://127.0.0.1:{listener.getsockname()[1]}")
        thread = threading.Thread(target=gateway.run, args=([listener],), daemon=True)
        thread.start()
        try:
            client.http.get("/health").raise_for_status()
            yield client
        finally:
            client.http.close()
            gateway.should_exit = True
            thread.join(PATIENCE)
