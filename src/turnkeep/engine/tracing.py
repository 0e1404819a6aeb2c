"""OpenTelemetry spans for a turn, its requests and its tools, in the GenAI conventions.

It is a hook like any other. With telemetry off, OpenTelemetry is never imported.
"""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import TYPE_CHECKING, Any

from turnkeep.core.endpoints import origin_of
from turnkeep.core.errors import ConfigError, ProviderError, TurnkeepError
from turnkeep.core.messages import Message, Reply, ToolCall, as_text
from turnkeep.core.registry import Active
from turnkeep.core.secrets import redact
from turnkeep.core.usage import Usage
from turnkeep.engine.model_request import ModelRequest
from turnkeep.tools.hooks import Hooks, Wrapper
from turnkeep.tools.tool import ToolContext
from turnkeep.util.jsonio import Json, clean, clean_text, dumps

if TYPE_CHECKING:
    from opentelemetry.trace import Span


def tracing_hooks(hooks: Hooks, active: Active) -> Hooks:
    """It is innermost, so it records what is really sent and run."""
    return Hooks([*hooks.all, _Tracing(active)]) if active.config["telemetry"] else hooks


class _Tracing:
    """Of one turn."""

    def __init__(self, active: Active) -> None:
        try:
            from opentelemetry import trace
        except ImportError:
            raise ConfigError(
                'telemetry needs an extra. In turnkeep\'s folder: pip install ".[otel]"'
            ) from None
        self._api, self._tracer = trace, trace.get_tracer("turnkeep")
        self._config = config = active.config
        self._spent = Usage()
        self._platform = active.provider.origin(config).get("platform", config["provider"])

    async def wrap_turn(self, context: ToolContext[Any], proceed: Wrapper) -> None:
        about = {
            "gen_ai.provider.name": self._platform,
            "gen_ai.request.model": self._config["model"],
            "turnkeep.request_id": context.request_id,
        }
        with self._span(context, "invoke_agent", None, about) as span:
            try:
                reply: Reply = await proceed()
            finally:
                _set(span, _usage(self._spent))
            _set(span, {"gen_ai.response.finish_reasons": [reply.stop_reason]})

    async def wrap_request(
        self, request: ModelRequest, context: ToolContext[Any], proceed: Wrapper
    ) -> Message:
        config = request.config
        _, host, port = origin_of(config["base_url"])
        is_same = config["provider"] == self._config["provider"]
        about = {
            "gen_ai.provider.name": self._platform if is_same else config["provider"],
            "gen_ai.request.model": request.model,
            "gen_ai.request.max_tokens": config["max_tokens"],
            "gen_ai.request.stream": config["streaming"],
            "server.address": host,
            "server.port": port,
        }
        with self._span(context, "chat", request.model, about, is_remote=True) as span:
            if self._shows_content(span) and not request.internal:
                # Only what is new: the whole history in each span would grow with its square.
                news = [each for each in request.new_messages if each["role"] != "assistant"]
                self._show(span, "gen_ai.input.messages", _messages(news))
                self._show(span, "gen_ai.system_instructions", [*map(_text, request.system)])
            message: Message = await proceed(request)
            metadata = message["metadata"]
            usage, reason = Usage.from_dict(metadata.get("usage")), metadata["stop_reason"]
            self._spent += usage
            outcome = {
                "gen_ai.response.id": metadata["response_id"],
                "gen_ai.response.model": metadata.get("model"),
                "gen_ai.response.finish_reasons": [reason],
                "turnkeep.provider_request_id": metadata["provider_request_id"],
            }
            _set(span, outcome | _usage(usage))
            if self._shows_content(span):
                said = [each | {"finish_reason": reason} for each in _messages([message])]
                self._show(span, "gen_ai.output.messages", said)
            return message

    async def wrap_tool(self, call: ToolCall, context: ToolContext[Any], proceed: Wrapper) -> Any:
        about = {
            "gen_ai.tool.name": call.name,
            "gen_ai.tool.call.id": call.call_id,
            "gen_ai.tool.type": "function",
        }
        with self._span(context, "execute_tool", call.name, about) as span:
            if self._shows_content(span):
                self._show(span, "gen_ai.tool.call.arguments", call.input)
            value = await proceed(call)
            if self._shows_content(span):
                self._show(span, "gen_ai.tool.call.result", value)
            return value

    @contextmanager
    def _span(
        self,
        context: ToolContext[Any],
        operation: str,
        subject: str | None,
        about: Json,
        *,
        is_remote: bool = False,
    ) -> Iterator["Span"]:
        """The API's own record of an exception is left off: its message may quote content."""
        api = self._api
        common = {
            "gen_ai.operation.name": operation,
            "gen_ai.conversation.id": context.session_id,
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


def _messages(messages: Sequence[Message]) -> list[Json]:
    return [{"role": message["role"], "parts": _parts(message)} for message in messages]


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
