"""A Messages request, checked whole and translated into a chat-completions request."""

from bisect import bisect
from dataclasses import dataclass, replace
from typing import Any

from msgspec import structs

from turnkeep.core.errors import suggest
from turnkeep.gateway import tools
from turnkeep.gateway.conversation import Conversation
from turnkeep.gateway.errors import ApiError, invalid, shown
from turnkeep.gateway.fields import CACHE, CONTENT, PASSES, Policy, Shape, Unsupported, expect
from turnkeep.gateway.settings import Route, Settings
from turnkeep.util import jsonio
from turnkeep.util.jsonio import Json

_LONGEST_MODEL_NAME = 256
_EFFORTS = ("low", "medium", "high", "xhigh", "max")
_BUDGET_STEPS = (4096, 16384)
_SAMPLING = ("temperature", "top_p", "top_k")
_FORMATS = Unsupported("output formats", PASSES)
_THINKING = Unsupported("thinking controls", PASSES)
_COUNTED = Shape(
    {"model": (str,), "messages": (list,)},
    {
        "max_tokens": (int,),
        "system": CONTENT,
        "stream": (bool,),
        "tools": (list,),
        "tool_choice": (dict,),
        "output_config": (dict,),
        "output_format": (dict,),
        "thinking": (dict,),
        "stop_sequences": (list,),
        "temperature": (int, float),
        "top_p": (int, float),
        "top_k": (int,),
    },
    {
        **CACHE,
        **dict.fromkeys(_SAMPLING, Unsupported("sampling options", PASSES)),
        "container": Unsupported("containers of server tools"),
        "mcp_servers": Unsupported("server tools", tolerated=""),
        "output_format": _FORMATS,
        **dict.fromkeys(("service_tier", "speed"), Unsupported("service tiers")),
        "stop_sequences": Unsupported("stop sequences", PASSES),
        "thinking": _THINKING,
        "metadata": Unsupported("metadata fields"),
        "context_management": Unsupported("context edits"),
    },
    idle={"mcp_servers": []},
)
_SENT = replace(_COUNTED, required={**_COUNTED.required, "max_tokens": (int,)})
_OUTPUT_CONFIG = Shape(
    {}, {"format": (dict,), "effort": (str,)}, {"effort": _THINKING, "format": _FORMATS}
)
_FORMAT = Shape({"type": (str,), "schema": (dict,)})


@dataclass(frozen=True, slots=True)
class Request:
    model: str
    """As the client named it."""
    chat: Json
    """All that is the same for any upstream."""
    max_tokens: int
    effort: str | None
    call_ids: set[str]
    policy: Policy

    @property
    def is_streamed(self) -> bool:
        return bool(self.chat["stream"])


def parse(body: bytes) -> Json:
    try:
        parsed: Json = jsonio.clean(jsonio.loads(body))
    except ValueError as error:
        raise ApiError(400, f"The request body cannot be read as JSON: {error}.") from None
    expect(parsed, "The request", (dict,))
    return parsed


def routes(model: Any, settings: Settings) -> list[Route]:
    """The model's route, then those of its fallbacks."""
    if not (isinstance(model, str) and 0 < len(model) <= _LONGEST_MODEL_NAME):
        raise invalid("model", f"expected 1 to {_LONGEST_MODEL_NAME} characters.")
    if not (first := settings.route(model)):
        hint = suggest(model, settings.aliases)
        raise ApiError(404, f"model: {shown(model)!r} is not served here. {hint}")
    others = ((name, settings.route(name)) for name in first.fallbacks)
    return [first, *(structs.replace(route, name=name) for name, route in others if route)]


def translate(
    parsed: Json, *, tolerate: bool, takes_files: bool = False, to_count: bool = False
) -> Request:
    policy = Policy(tolerate)
    fields = policy.check(parsed, "", _COUNTED if to_count else _SENT)
    max_tokens = fields.get("max_tokens", 1)
    if max_tokens < 0:
        raise invalid("max_tokens", "expected 1 or more.")
    if max_tokens == 0:  # It asks Claude to fill its cache.
        policy.mend("max_tokens", "max_tokens", "expected 1 or more.")

    messages, conversation = fields["messages"], Conversation(policy, takes_files)
    conversation.read(fields.get("system", ""), messages)
    if not to_count:
        conversation.require_prompt(f"messages.{len(messages) - 1}")
    output = policy.check(fields.get("output_config", {}), "output_config", _OUTPUT_CONFIG)
    chat = {
        "messages": conversation.messages,
        "stream": fields.get("stream", False),
        **tools.translate(fields.get("tools", []), fields.get("tool_choice"), messages, policy),
        **_passed_on(fields, output, policy),
    }
    if chat["stream"]:
        chat["stream_options"] = {"include_usage": True}
    effort = _effort(fields.get("thinking", {}), conversation.effort or output.get("effort"))
    return Request(fields["model"], chat, max(max_tokens, 1), effort, conversation.call_ids, policy)


def _effort(thinking: Json, effort: Any) -> str | None:
    """Anthropic's three controls as the one that upstreams have."""
    match thinking:
        case {"type": "disabled"}:
            return "none"
        case _ if effort in _EFFORTS:
            return str(effort)
        case {"budget_tokens": int(budget)}:
            return _EFFORTS[bisect(_BUDGET_STEPS, budget)]
    return "medium" if thinking else None


def _passed_on(fields: Json, output: Json, policy: Policy) -> Json:
    """What is left of these after `Policy.check` is what --tolerate lets through."""
    chat = {name: fields[name] for name in _SAMPLING if name in fields}
    if stops := fields.get("stop_sequences"):
        for number, stop in enumerate(stops):
            expect(stop, f"stop_sequences.{number}", (str,))
        chat["stop"] = stops
    if given := output.get("format") or fields.get("output_format"):
        path = "output_config.format" if "format" in output else "output_format"
        wanted = policy.check(given, path, _FORMAT)
        if wanted["type"] != "json_schema":
            raise invalid(f"{path}.type", "expected json_schema.")
        schema = {"name": "output", "schema": wanted["schema"], "strict": True}
        chat["response_format"] = {"type": "json_schema", "json_schema": schema}
    return chat
