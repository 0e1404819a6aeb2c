"""OpenTelemetry spans for a turn, its requests and its tools, in the GenAI conventions.

Each method takes the work and returns it traced. With telemetry off it returns the same object,
and OpenTelemetry is never imported.
"""

from collections.abc import Awaitable, Iterator, Sequence
from contextlib import contextmanager
from typing import TYPE_CHECKING, Any, TypeVar
from urllib.parse import urlsplit

from turnkeep.core.converter import Converter
from turnkeep.core.errors import ConfigError, ProviderError, TurnkeepError
from turnkeep.core.history import Entry
from turnkeep.core.messages import Message, ToolCall, as_text
from turnkeep.core.secrets import redact
from turnkeep.core.settings import Config
from turnkeep.core.usage import Usage
from turnkeep.store.journal import Journal
from turnkeep.util.jsonio import Json, clean, clean_text, dumps

if TYPE_CHECKING:
    from opentelemetry.trace import Span

T = TypeVar("T")

_SAID_TO_THE_MODEL = ("prompt", "system", "result")


class Trace:
    """The trace of one turn. This one records nothing."""

    def turn(self, work: Awaitable[T]) -> Awaitable[T]:
        return work

    def request(
        self, work: Awaitable[list[Entry]], config: Config, model: str
    ) -> Awaitable[list[Entry]]:
        """`work` gives the entries to store, of which the last is the reply."""
        return work

    def tool(self, work: Awaitable[T], call: ToolCall) -> Awaitable[T]:
        return work


def trace_of(config: Config, journal: Journal, converter: Converter, request_id: str) -> Trace:
    return _Spans(config, journal, converter, request_id) if config["telemetry"] else Trace()


class _Spans(Trace):
    def __init__(
        self, config: Config, journal: Journal, converter: Converter, request_id: str
    ) -> None:
        try:
            from opentelemetry import trace
        except ImportError:
            raise ConfigError(
                'telemetry needs an extra. In turnkeep\'s folder: pip install ".[otel]"'
            ) from None
        self._api, self._tracer = trace, trace.get_tracer("turnkeep")
        self._config, self._journal, self._converter = config, journal, converter
        self._request_id = request_id
        self._spent = Usage()
        self._platform = converter.provider.origin(config).get("platform", config["provider"])

    async def turn(self, work: Awaitable[T]) -> T:
        about = {
            "gen_ai.provider.name": self._platform,
            "gen_ai.request.model": self._config.get("model"),
            "turnkeep.request_id": self._request_id,
        }
        with self._span("invoke_agent", None, about) as span:
            try:
                outcome = await work
            finally:
                _set(span, _usage(self._spent))
            if reply := self._journal.history.reply:
                _set(span, {"gen_ai.response.finish_reasons": [reply.meta["stop_reason"]]})
            return outcome

    async def request(
        self, work: Awaitable[list[Entry]], config: Config, model: str
    ) -> list[Entry]:
        url, history = urlsplit(config.get("base_url") or ""), self._journal.history
        about = {
            "gen_ai.provider.name": self._platform,
            "gen_ai.request.model": model,
            "gen_ai.request.max_tokens": config.get("max_tokens"),
            "gen_ai.request.stream": config.get("streaming"),
            "server.address": url.hostname,
            "server.port": url.port or {"http": 80, "https": 443}.get(url.scheme),
        }
        with self._span("chat", model, about, is_remote=True) as span:
            # A request for a summary has its own settings, and is not made of this history.
            if self._shows_content(span) and config is self._config:
                # Only what is new: the whole history in each span would grow with its square.
                news = [each for each in history.unanswered if each.kind in _SAID_TO_THE_MODEL]
                system = history.setup["system"] if history.setup else []
                self._show(span, "gen_ai.input.messages", self._messages(news))
                self._show(span, "gen_ai.system_instructions", [_text(f["text"]) for f in system])
            entries = await work
            meta = entries[-1].meta
            usage, response = Usage.from_dict(meta.get("usage")), meta.get("response", {})
            self._spent += usage
            outcome = {
                "gen_ai.response.id": response.get("id"),
                "gen_ai.response.model": response.get("model"),
                "gen_ai.response.finish_reasons": [meta.get("stop_reason", "other")],
                "turnkeep.provider_request_id": meta.get("provider_request_id"),
            }
            _set(span, outcome | _usage(usage))
            if self._shows_content(span):
                ending = {"finish_reason": meta.get("stop_reason", "other")}
                said = [each | ending for each in self._messages(entries[-1:])]
                self._show(span, "gen_ai.output.messages", said)
            return entries

    async def tool(self, work: Awaitable[T], call: ToolCall) -> T:
        about = {
            "gen_ai.tool.name": call.name,
            "gen_ai.tool.call.id": call.call_id,
            "gen_ai.tool.type": "function",
        }
        with self._span("execute_tool", call.name, about) as span:
            if self._shows_content(span):
                self._show(span, "gen_ai.tool.call.arguments", call.input)
            value = await work
            if self._shows_content(span):
                self._show(span, "gen_ai.tool.call.result", value)
            return value

    @contextmanager
    def _span(
        self, operation: str, subject: str | None, about: Json, *, is_remote: bool = False
    ) -> Iterator["Span"]:
        """The API's own record of an exception is left off: its message may quote content."""
        api = self._api
        common = {
            "gen_ai.operation.name": operation,
            "gen_ai.conversation.id": self._journal.row.id or None,
        }
        with self._tracer.start_as_current_span(
            f"{operation} {subject}" if subject else operation,
            kind=api.SpanKind.CLIENT if is_remote else api.SpanKind.INTERNAL,
            attributes=_known(common | about),
            record_exception=False,
            set_status_on_exception=False,
        ) as span:
            try:
                yield span
            except (Exception, SystemExit) as error:
                _set(span, _failure(error))
                words = self._safe(str(error)) if self._shows_content(span) else None
                span.set_status(api.StatusCode.ERROR, words)
                raise
            except BaseException:
                span.set_attribute("turnkeep.cancelled", True)
                raise

    def _shows_content(self, span: "Span") -> bool:
        return bool(self._config["telemetry_content"]) and span.is_recording()

    def _show(self, span: "Span", key: str, value: Any) -> None:
        try:
            text = value if isinstance(value, str) else dumps(clean(value)).decode()
        except ValueError:  # A tool's own object. The next request's span has it as it was sent.
            return
        span.set_attribute(key, self._safe(text))

    def _safe(self, text: str) -> str:
        return redact(clean_text(text), self._config.secrets)

    def _messages(self, entries: Sequence[Entry]) -> list[Json]:
        viewed = (self._converter.view(each) for each in entries if each.message)
        return [{"role": message["role"], "parts": _parts(message)} for message in viewed]


def _text(words: str) -> Json:
    return {"type": "text", "content": words}


def _parts(message: Message) -> list[Json]:
    content, metadata = message["content"], message["metadata"]
    if message["role"] == "tool":
        call_id = metadata["tool_call_id"]
        return [{"type": "tool_call_response", "id": call_id, "response": as_text(content)}]
    thought = metadata.get("reasoning")
    return [
        *([{"type": "reasoning", "content": thought}] if thought else []),
        *([_text(content)] if content else []),
        *(
            {
                "type": "tool_call",
                "id": each["id"],
                "name": each["name"],
                "arguments": each["input"],
            }
            for each in metadata.get("tool_calls", ())
        ),
    ]


def _usage(usage: Usage) -> Json:
    return {
        "gen_ai.usage.input_tokens": usage.prompt_tokens,  # The conventions count the cache in.
        "gen_ai.usage.output_tokens": usage.output_tokens,
        "gen_ai.usage.cache_read.input_tokens": usage.cache_read_tokens,
        "gen_ai.usage.cache_creation.input_tokens": usage.cache_write_tokens,
        "turnkeep.cost": usage.cost,
    }


def _failure(error: BaseException) -> Json:
    kind = error.category if isinstance(error, TurnkeepError) else type(error).__qualname__
    if not isinstance(error, ProviderError):
        return {"error.type": kind}
    return {
        "error.type": kind,
        "http.response.status_code": error.status,
        "turnkeep.retryable": error.retryable,
        "turnkeep.provider_request_id": error.provider_request_id,
    }


def _known(attributes: Json) -> Json:
    return {key: value for key, value in attributes.items() if value is not None}


def _set(span: "Span", attributes: Json) -> None:
    span.set_attributes(_known(attributes))
