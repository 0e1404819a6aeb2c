"""A Messages request, checked whole and translated into a chat-completions request."""

from dataclasses import dataclass, replace

from turnkeep.core import jsonio
from turnkeep.core.errors import suggest
from turnkeep.core.jsonio import Json
from turnkeep.gateway import tools
from turnkeep.gateway.conversation import Conversation
from turnkeep.gateway.errors import ApiError, invalid
from turnkeep.gateway.fields import (
    CACHE,
    CONTENT,
    DROPS,
    NUMBER,
    PASSES,
    Policy,
    Shape,
    Unsupported,
    expect,
    shown,
)
from turnkeep.gateway.settings import Route, Settings

_LONGEST_MODEL_NAME = 256
_BYTES_PER_TOKEN = 3.5
_TOKENS_PER_IMAGE = 1600
_SAMPLING = ("temperature", "top_p", "top_k")
_THINKING = Unsupported("thinking controls", DROPS)
_COUNTED = Shape(
    {"model": (str,), "messages": (list,)},
    {
        "max_tokens": (int,),
        "system": CONTENT,
        "stream": (bool,),
        "tools": (list,),
        "tool_choice": (dict,),
        "output_config": (dict,),
        "stop_sequences": (list,),
        "temperature": NUMBER,
        "top_p": NUMBER,
        "top_k": (int,),
    },
    {
        **CACHE,
        **dict.fromkeys(_SAMPLING, Unsupported("sampling options", PASSES)),
        **dict.fromkeys(("container", "mcp_servers"), Unsupported("server tools")),
        **dict.fromkeys(("service_tier", "speed"), Unsupported("service tiers", DROPS)),
        "stop_sequences": Unsupported("stop sequences", PASSES),
        "thinking": _THINKING,
        "metadata": Unsupported("metadata fields", DROPS),
        "context_management": Unsupported("context edits", DROPS),
    },
)
_SENT = replace(_COUNTED, required={**_COUNTED.required, "max_tokens": (int,)})
_OUTPUT_CONFIG = Shape(
    {},
    {"format": (dict,)},
    {"effort": _THINKING, "format": Unsupported("output formats", PASSES)},
)
_FORMAT = Shape({"type": (str,), "schema": (dict,)})


@dataclass(frozen=True, slots=True)
class Request:
    model: str
    """As the client named it."""
    route: Route
    chat: Json
    call_ids: set[str]
    dropped: set[str]

    @property
    def is_streamed(self) -> bool:
        return bool(self.chat["stream"])


def translate(body: bytes, settings: Settings, *, to_count: bool = False) -> Request:
    try:
        parsed = jsonio.clean(jsonio.loads(body))
    except ValueError as error:
        raise ApiError(400, f"The request body cannot be read as JSON: {error}.") from None
    policy = Policy(settings.options.tolerate)
    fields = policy.check(parsed, "", _COUNTED if to_count else _SENT)
    if fields.get("max_tokens", 1) < 1:
        raise invalid("max_tokens", "expected 1 or more.")
    route = _route(fields["model"], settings)

    named = route.upstream.reasoning_field
    conversation = Conversation(
        policy, ("reasoning_content", "reasoning") if named == "both" else (named,)
    )
    conversation.read(fields.get("system", ""), fields["messages"])
    if conversation.messages[-1]["role"] == "assistant" and not to_count:
        raise invalid(
            f"messages.{len(fields['messages']) - 1}",
            "assistant message prefill is not supported, as some upstreams go on from it and "
            "others start anew. End with a user message.",
        )

    chat = {
        "model": route.model or fields["model"],
        "messages": conversation.messages,
        route.upstream.max_tokens_field: fields.get("max_tokens"),
        "stream": fields.get("stream", False),
        **tools.translate(fields.get("tools", []), fields.get("tool_choice"), policy),
        **_passed_on(fields, policy),
    }
    if chat["stream"]:
        chat["stream_options"] = {"include_usage": True}
    return Request(fields["model"], route, chat, conversation.call_ids, policy.dropped)


def _route(model: str, settings: Settings) -> Route:
    if not 0 < len(model) <= _LONGEST_MODEL_NAME:
        raise invalid("model", f"expected 1 to {_LONGEST_MODEL_NAME} characters.")
    if route := settings.route(model):
        return route
    hint = suggest(model, settings.aliases)
    raise ApiError(404, f"model: {shown(model)!r} is not served here. {hint}")


def estimate_tokens(request: Request) -> int:
    """By size alone: chat completions has no way to count, and each model has its own tokens."""
    size, images = len(jsonio.dumps(request.chat.get("tools", []))), 0
    for message in request.chat["messages"]:
        counted = dict(message)
        if "reasoning_content" in counted:
            counted.pop("reasoning", None)
        if isinstance(parts := message["content"], list):
            counted["content"] = [part["text"] for part in parts if "text" in part]
            images += len(parts) - len(counted["content"])
        size += len(jsonio.dumps(counted))
    return round(size / _BYTES_PER_TOKEN) + images * _TOKENS_PER_IMAGE


def _passed_on(fields: Json, policy: Policy) -> Json:
    """What is left of these after `Policy.check` is what --tolerate lets through."""
    chat = {name: fields[name] for name in _SAMPLING if name in fields}
    if stops := fields.get("stop_sequences"):
        for number, stop in enumerate(stops):
            expect(stop, f"stop_sequences.{number}", (str,))
        chat["stop"] = stops
    output = policy.check(fields.get("output_config", {}), "output_config", _OUTPUT_CONFIG)
    if "format" in output:
        wanted = policy.check(output["format"], "output_config.format", _FORMAT)
        if wanted["type"] != "json_schema":
            raise invalid("output_config.format.type", "expected json_schema.")
        schema = {"name": "output", "schema": wanted["schema"], "strict": True}
        chat["response_format"] = {"type": "json_schema", "json_schema": schema}
    return chat
