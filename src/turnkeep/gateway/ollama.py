"""Asking Ollama whether a prompt fits.

Its chat-completions route drops old messages to make room, and no count in the reply proves it.
Its own route can be told to refuse instead. The prompt that it reads there stays in its cache, so
the real request does not pay for it again.
"""

from turnkeep.gateway.errors import ApiError
from turnkeep.gateway.settings import Upstream
from turnkeep.gateway.upstream import Upstreams
from turnkeep.util.jsonio import Json, dumps, loads


async def check_fit(chat: Json, upstream: Upstream, upstreams: Upstreams) -> bool:
    """True if it fits, and False if Ollama did not say. Raises ApiError if it does not fit."""
    try:
        async with upstreams.ask(upstream, "/api/chat", dumps(_native(chat))) as answer:
            return b'"prompt_eval_count"' in await answer.body()
    except ApiError as error:
        if error.is_overflow:
            raise
        return False


def _native(chat: Json) -> Json:
    """The same prompt as Ollama makes of a chat-completions request."""
    messages: list[Json] = []
    names: dict[str, str] = {}
    for message in chat["messages"]:
        if isinstance(parts := message["content"], list):
            messages += [{"role": message["role"], **_part(part)} for part in parts]
            continue
        native = message | {"thinking": message.get("reasoning", "")}
        if calls := message.get("tool_calls"):
            names |= {call["id"]: call["function"]["name"] for call in calls}
            native["tool_calls"] = [_call(call) for call in calls]
        messages.append(native | {"tool_name": names.get(message.get("tool_call_id", ""), "")})
    effort = chat.get("reasoning_effort")
    return {
        "model": chat["model"],
        "messages": messages,
        "tools": chat.get("tools"),
        "think": False if effort == "none" else effort,
        "truncate": False,
        "stream": False,
        "options": {"num_predict": 1},
    }


def _part(part: Json) -> Json:
    if part["type"] == "image_url":
        return {"images": [part["image_url"]["url"].partition(",")[2]]}
    return {"content": part.get("text", "")}


def _call(call: Json) -> Json:
    function = call["function"]
    return {"id": call["id"], "function": function | {"arguments": loads(function["arguments"])}}
