"""How upstreams differ in what they take.

Each repair changes a request in place, and returns the names of what it changed. It is applied
ahead where the server is known to need it, and otherwise after a refusal that calls for it.
"""

import hashlib
import re
from collections.abc import Callable
from itertools import pairwise

from turnkeep.gateway import blocks
from turnkeep.gateway.errors import ApiError
from turnkeep.util.jsonio import Json

_MAX_TOKENS_FIELDS = ("max_tokens", "max_completion_tokens")
_REASONING_CONTROLS = ("reasoning_effort", "chat_template_kwargs", "thinking", "reasoning")
_OPTIONS = ("top_k", "top_p", "temperature", "stream_options", "parallel_tool_calls")
_REASONING_FIELDS = ("reasoning", "reasoning_content", "reasoning_details")
_NINE_CHARACTERS = re.compile(r"[A-Za-z0-9]{9}")
# Google's documented value for a call that another model made.
_UNSIGNED = {"google": {"thought_signature": "skip_thought_signature_validator"}}
_TOO_MANY_OUTPUT_TOKENS = re.compile(
    r"max_?(completion_|new_|output_?)?tokens.*(too large|range|at most|exceed|less than|maximum)",
    re.I,
)
_COUNTS_OUTPUT = re.compile(r"max_\w*tokens|\d+ (tokens )?((in|for) the )?(completion|output)")
_WINDOW = re.compile(r"context length (?:is|of) (?:only )?(\d+)")
_PROMPT = re.compile(r"(\d+) (?:in the messages|input tokens|tokens from the input|of text input)")


def reasoning_controls(dialect: str | None, effort: str) -> Json:
    """`effort` is Anthropic's, or `none`."""
    is_on = effort != "none"
    usual = effort if effort in ("none", "low", "medium") else "high"
    match dialect:
        case "openrouter":
            return {"reasoning": {"effort": "xhigh" if effort in ("xhigh", "max") else usual}}
        case "deepseek" if is_on:
            return {"thinking": {"type": "enabled"}, "reasoning_effort": effort}
        case "deepseek":
            return {"thinking": {"type": "disabled"}}
        case "mistral":
            return {"reasoning_effort": "high" if is_on else "none"}
        case "vllm" | "sglang" | "llama.cpp":
            # Many chat templates know only the switch.
            return {"reasoning_effort": usual, "chat_template_kwargs": {"enable_thinking": is_on}}
    return {"reasoning_effort": usual}


def _remove(chat: Json, names: tuple[str, ...]) -> list[str]:
    return [name for name in names if chat.pop(name, None) is not None]


def _replace_messages(chat: Json, messages: list[Json], name: str) -> list[str]:
    """The messages are shared with the fallbacks, so they are replaced and never changed."""
    before, chat["messages"] = chat["messages"], messages
    return [name] if messages != before else []


def _map_calls(message: Json, change: Callable[[Json], Json]) -> Json:
    calls = message.get("tool_calls")
    return message | {"tool_calls": list(map(change, calls))} if calls else message


def _omit(fields: Json, *names: str) -> Json:
    return {name: value for name, value in fields.items() if name not in names}


def _without_reasoning_controls(chat: Json) -> list[str]:
    # Older vLLM and SGLang refuse the effort `none`, and still take the template's switch.
    if "chat_template_kwargs" in chat and _remove(chat, ("reasoning_effort",)):
        return ["effort"]
    return ["effort", "thinking"] if _remove(chat, _REASONING_CONTROLS) else []


def _without_past_reasoning(chat: Json) -> list[str]:
    messages = [
        _map_calls(_omit(message, *_REASONING_FIELDS), lambda call: _omit(call, "extra_content"))
        for message in chat["messages"]
    ]
    return _replace_messages(chat, messages, "reasoning_content")


def _with_empty_reasoning(chat: Json) -> list[str]:
    messages = [
        {"reasoning_content": ""} | message if message["role"] == "assistant" else message
        for message in chat["messages"]
    ]
    return _replace_messages(chat, messages, "missing-thinking")


def _with_signatures(chat: Json) -> list[str]:
    def sign(message: Json) -> Json:
        first, *rest = message["tool_calls"]
        return message | {"tool_calls": [{"extra_content": _UNSIGNED} | first, *rest]}

    messages = [sign(each) if "tool_calls" in each else each for each in chat["messages"]]
    return _replace_messages(chat, messages, "missing-signature")


def _with_short_ids(chat: Json) -> list[str]:
    def shorten(fields: Json, name: str = "id") -> Json:
        if name not in fields or _NINE_CHARACTERS.fullmatch(fields[name]):
            return fields
        return fields | {name: hashlib.sha256(fields[name].encode()).hexdigest()[:9]}

    messages = [_map_calls(shorten(each, "tool_call_id"), shorten) for each in chat["messages"]]
    return _replace_messages(chat, messages, "tool_use_id")


def _with_replies_after_results(chat: Json) -> list[str]:
    messages = chat["messages"][:1]
    for before, message in pairwise(chat["messages"]):
        if (before["role"], message["role"]) == ("tool", "user"):
            messages.append({"role": "assistant", "content": "[The results have arrived.]"})
        messages.append(message)
    return _replace_messages(chat, messages, "text-after-tool_result")


def _without_empty_replies(chat: Json) -> list[str]:
    messages = [
        each | {"content": "[No reply.]"}
        if each["role"] == "assistant" and not each["content"] and "tool_calls" not in each
        else each
        for each in chat["messages"]
    ]
    return _replace_messages(chat, messages, "empty-message")


def _with_one_required_tool(chat: Json) -> list[str]:
    if not isinstance(choice := chat.get("tool_choice"), dict):
        return []
    name = choice["function"]["name"]
    chat["tools"] = [tool for tool in chat["tools"] if tool["function"]["name"] == name]
    chat["tool_choice"] = "required"
    return ["tool_choice"]


def _without_media(chat: Json) -> list[str]:
    def words(part: Json) -> str:
        what = "An image" if part["type"] == "image_url" else "A PDF"
        return str(part.get("text", f"[{what} was left out, because this model refused it.]"))

    messages = [
        each | {"content": blocks.BREAK.join(map(words, each["content"]))}
        if isinstance(each["content"], list)
        else each
        for each in chat["messages"]
    ]
    return _replace_messages(chat, messages, "media")


_Repair = Callable[[Json], list[str]]
_AHEAD: dict[str | None, tuple[_Repair, ...]] = {
    "deepseek": (_with_empty_reasoning,),
    "gemini": (_with_signatures,),
    "llama.cpp": (_with_one_required_tool,),  # It takes a named choice for `auto`, in silence.
    "mistral": (
        _without_past_reasoning,
        _with_short_ids,
        _with_replies_after_results,
        _without_empty_replies,
    ),
}
_AFTER: dict[str, _Repair] = {
    r"be passed back|missing.{0,3}reasoning_c|reasoning_content is miss": _with_empty_reasoning,
    r"thought.?signature": _with_signatures,
    r"reasoning_(content|details)|extra_content|assistant\W+reasoning": _without_past_reasoning,
    r"length of 9|(call_|\.)id\W+string too long": _with_short_ids,
    r"role .user. after role .tool|roles must alternate": _with_replies_after_results,
    r"either content or tool_calls|must not be empty": _without_empty_replies,
    r"tool_choice": _with_one_required_tool,
    r"image|multi.?modal|vision|\bpdf\b": _without_media,
    r"reasoning|think|chat_template_kwargs": _without_reasoning_controls,
}
_LAST_RESORTS = (_without_reasoning_controls, _without_past_reasoning, _without_media)


def prepare(chat: Json, dialect: str | None) -> list[str]:
    return [name for repair in _AHEAD.get(dialect, ()) for name in repair(chat)]


def _blames_max_tokens(error: ApiError) -> bool:
    words = error.upstream_words
    if not error.is_overflow:
        return bool(_TOO_MANY_OUTPUT_TOKENS.search(words))
    window, prompt = _WINDOW.search(words), _PROMPT.search(words)
    is_full = window and prompt and int(prompt[1]) >= int(window[1])
    return not is_full and bool(_COUNTS_OUTPUT.search(words))


class Recovery:
    """Changes one request after each refusal. No repair is made twice, so the attempts end."""

    def __init__(self, chat: Json, tolerate: bool) -> None:
        self._chat = chat
        self._tolerate = tolerate
        self._made: set[_Repair] = set()

    def after(self, error: ApiError) -> list[str]:
        """The names of what was changed. Without any, another attempt is of no use."""
        chat, words = self._chat, error.upstream_words
        if error.upstream_status == 413 and self._tolerate:
            return _without_media(chat)
        if error.upstream_status not in (400, 404, 422, 500):
            return []
        if _blames_max_tokens(error):
            # Only the server knows the room exactly. Told no limit, it takes the room that is left.
            return ["max_tokens"] if _remove(chat, _MAX_TOKENS_FIELDS) else []
        if error.is_overflow or not self._tolerate:
            return []
        if "max_completion_tokens" in words and "max_tokens" in chat:
            chat["max_completion_tokens"] = chat.pop("max_tokens")
            return ["max_tokens"]
        if removed := _remove(chat, tuple(name for name in _OPTIONS if name in words)):
            return removed
        repairs = [repair for sign, repair in _AFTER.items() if re.search(sign, words, re.I)]
        if error.upstream_status in (400, 422):
            repairs += _LAST_RESORTS
        for repair in repairs:
            if repair not in self._made and (names := repair(chat)):
                if repair is not _without_reasoning_controls:  # That one has two steps.
                    self._made.add(repair)
                return names
        return []
