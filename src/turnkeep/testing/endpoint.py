"""The scripted endpoint. It checks each request as the API would, then plays the next script."""

import threading
from collections import deque
from collections.abc import Callable
from contextlib import suppress
from copy import deepcopy
from typing import Any, Self

from turnkeep.testing import signing
from turnkeep.testing.prompt_cache import PromptCache
from turnkeep.testing.rules import Refusal, check_request
from turnkeep.testing.rules.models import rules_for
from turnkeep.testing.script import Raw, Script, stream_events
from turnkeep.testing.server import Request, Server
from turnkeep.util.jsonio import Json

Responder = Callable[[Request], Script | Raw]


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
        self.responder: Responder | None = None
        """Answers once the queue of scripts is empty."""
        self._queue: deque[Script | Raw] = deque()
        self._arrived = threading.Condition()
        self._server = Server(self)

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
        self._queue.extend(scripts)
        return self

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

    def events(self, script: Script, response: Json) -> list[Json]:
        """The same reply as a stream. Each event has a `type`."""
        return list(stream_events(response, script.cut))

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
