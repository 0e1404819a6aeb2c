"""The work of server tools as readers see it: notices while it happens, and metadata after."""

from contextlib import suppress
from typing import Any

from anthropic_plugins.content.blocks import SERVER_CALL_TYPES
from turnkeep.core.events import NoticeEvent
from turnkeep.core.messages import Native
from turnkeep.util.jsonio import Json, as_mapping, clean, loads, mappings_in
from turnkeep.util.text import one_line

_WIDTH = 160
# What a call does, and the argument that says most about it.
_DOING = {
    "web_search": ("Searching the web", "query"),
    "web_fetch": ("Reading", "url"),
    "code_execution": ("Running code", "code"),
    "bash_code_execution": ("Running", "command"),
    "text_editor_code_execution": ("Working on", "path"),
    "tool_search_tool_bm25": ("Looking for tools", "query"),
    "tool_search_tool_regex": ("Looking for tools", "pattern"),
}


class Progress:
    """Follows one stream. A call is told of once its arguments are whole, and so is its result."""

    def __init__(self) -> None:
        self._open: dict[int, tuple[Native, list[str]]] = {}

    def notices(self, event: Native) -> tuple[NoticeEvent, ...]:
        index = event["index"]
        if event["type"] == "content_block_start":
            block = event["content_block"]
            if block["type"] in SERVER_CALL_TYPES:
                self._open[index] = block, []
            elif _is_result(block):
                return _told("ended", _result(block), _result_words(block))
        elif event["type"] == "content_block_delta":
            if index in self._open:
                self._open[index][1].append(event["delta"]["partial_json"])
        elif (opened := self._open.pop(index, None)) and not event.get("incomplete"):
            call = _call(opened[0])
            with suppress(ValueError):
                call["input"] = as_mapping(loads("".join(opened[1])))
            return _told("started", call, _call_words(call))
        return ()


def server_calls(content: list[Native]) -> list[Json]:
    """A call and its result make one mapping, unless a pause puts them in different replies."""
    calls: dict[str, Json] = {}
    for block in content:
        if block["type"] in SERVER_CALL_TYPES:
            calls[str(block.get("id"))] = _call(block)
        elif _is_result(block):
            calls.setdefault(str(block["tool_use_id"]), {}).update(_result(block))
    return list(calls.values())


def _is_result(block: Native) -> bool:
    return block["type"].endswith("_tool_result") and "tool_use_id" in block


def _call(block: Native) -> Json:
    server = {"server": block["server_name"]} if "server_name" in block else {}
    arguments = as_mapping(block.get("input"))
    return {"id": block.get("id"), "name": block.get("name"), **server, "input": arguments}


def _result(block: Native) -> Json:
    body = as_mapping(block.get("content"))
    pages = [body, *mappings_in(block.get("content"))]
    found = {
        "error": body.get("error_code") or (block.get("is_error") and "tool_error"),
        "sources": [
            {"url": p["url"], "title": p.get("title") or as_mapping(p.get("content")).get("title")}
            for p in pages
            if "url" in p
        ],
        "files": [
            each["file_id"] for each in mappings_in(body.get("content")) if "file_id" in each
        ],
        "tools": [each.get("tool_name") for each in mappings_in(body.get("tool_references"))],
    }
    ended = {"id": block["tool_use_id"], "is_error": bool(found["error"])}
    if "return_code" in body:
        ended["exit_status"] = body["return_code"]
    return ended | {key: value for key, value in found.items() if value}


def _call_words(call: Json) -> str:
    if "server" in call:
        return f"Calling {call['name']} on {call['server']}"
    doing, key = _DOING.get(call["name"], (f"Using {call['name']}", ""))
    return f"{doing}: {call['input'][key]}" if key in call["input"] else doing


def _result_words(block: Native) -> str:
    result, tool = _result(block), block["type"].removesuffix("_tool_result")
    if result["is_error"]:
        return f"{tool} failed: {result['error']}"
    if tool == "web_search":
        return f"Found {_counted(result.get('sources', []), 'page')}"
    if tool == "tool_search":
        return f"Found {_counted(result.get('tools', []), 'tool')}"
    if "files" in result:
        return f"Made {_counted(result['files'], 'file')}: {', '.join(map(str, result['files']))}"
    if "sources" in result:
        return f"Read {result['sources'][0]['title'] or result['sources'][0]['url']}"
    return f"Exit status {result['exit_status']}" if "exit_status" in result else f"{tool} answered"


def _told(status: str, details: Json, words: str) -> tuple[NoticeEvent, ...]:
    with suppress(ValueError):  # What cannot be stored fails the reply, with better words.
        line = one_line(clean(words), _WIDTH)
        return (NoticeEvent("server_tool", line, {"status": status, **clean(details)}),)
    return ()


def _counted(things: list[Any], noun: str) -> str:
    return f"{len(things)} {noun}{'' if len(things) == 1 else 's'}"
