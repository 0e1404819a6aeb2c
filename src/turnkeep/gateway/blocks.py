"""The content blocks that each part of a request may hold."""

from collections.abc import Iterator
from typing import Any

from turnkeep.core.jsonio import Json
from turnkeep.gateway.errors import ApiError, invalid
from turnkeep.gateway.fields import (
    CACHE,
    CONTENT,
    PASSES,
    Policy,
    Shape,
    Unsupported,
    expect,
    shown,
)

_TYPE = {"type": (str,)}
_TOOLSET = {"toolset_name": Unsupported("toolsets")}
_SHAPES = {
    "text": Shape(
        _TYPE | {"text": (str,)},
        unsupported=CACHE
        | {"citations": Unsupported("citations"), "parsed_output": Unsupported("parsed outputs")},
        idle={"citations": []},
    ),
    "thinking": Shape(_TYPE | {"thinking": (str,)}, {"signature": (str,)}, CACHE),
    "tool_use": Shape(
        _TYPE | {"id": (str,), "name": (str,), "input": (dict,)},
        unsupported=CACHE | _TOOLSET | {"caller": Unsupported("calls made by server tools")},
        idle={"caller": {"type": "direct"}},
    ),
    "tool_result": Shape(
        _TYPE | {"tool_use_id": (str,)},
        {"content": CONTENT, "is_error": (bool,), "status": (str,)},
        CACHE | _TOOLSET,
    ),
    "image": Shape(_TYPE | {"source": (dict,)}, unsupported=CACHE),
}
_ALLOWED = {
    "system": ("text",),
    "user": ("text", "tool_result", "image"),
    "assistant": ("text", "thinking", "tool_use"),
    "tool_result": ("text", "image"),
}
_IMAGES = Unsupported("images", PASSES)
_BASE64_SOURCE = Shape(_TYPE | {"media_type": (str,), "data": (str,)})
_URL_SOURCE = Shape(_TYPE | {"url": (str,)})
_IMAGE_TYPES = ("image/jpeg", "image/png", "image/gif", "image/webp")
_UNSIGNED_ONLY = "Leave the block out: only thinking with an empty signature can come back."
_REFUSED = {
    "document": "document blocks are not supported. Send the document's text in a text block.",
    "redacted_thinking": f"redacted_thinking cannot be read by this model. {_UNSIGNED_ONLY}",
}


def read(content: Any, path: str, holder: str, policy: Policy) -> Iterator[tuple[str, Json]]:
    """Each checked block of a string or a list, with its path."""
    if isinstance(content, str):
        yield path, {"type": "text", "text": content}
        return
    for number, value in enumerate(content):
        place = f"{path}.{number}"
        expect(value, place, (dict,))
        kind = value.get("type")
        expect(kind, f"{place}.type", (str,))
        if kind not in _ALLOWED[holder]:
            raise _misplaced(kind, place, holder)
        if kind == "image":
            policy.admit(_IMAGES, place)
        block = policy.check(value, place, _SHAPES[kind])
        if block.get("signature"):
            problem = f"signed thinking cannot be verified here. {_UNSIGNED_ONLY}"
            raise invalid(f"{place}.signature", problem)
        yield place, block


def image_part(block: Json, path: str, policy: Policy) -> Json:
    path = f"{path}.source"
    match block["source"].get("type"):
        case "base64":
            source = policy.check(block["source"], path, _BASE64_SOURCE)
            if source["media_type"] not in _IMAGE_TYPES:
                raise invalid(f"{path}.media_type", f"expected one of {', '.join(_IMAGE_TYPES)}.")
            url = f"data:{source['media_type']};base64,{source['data']}"
        case "url":
            url = policy.check(block["source"], path, _URL_SOURCE)["url"]
            # Some upstreams would read a file: URL from their own disk.
            if not url.lower().startswith(("http://", "https://")):
                raise invalid(f"{path}.url", "expected an http or https URL.")
        case _:
            raise invalid(f"{path}.type", "expected base64 or url. Send the image's own data.")
    return {"type": "image_url", "image_url": {"url": url}}


def _misplaced(kind: str, path: str, holder: str) -> ApiError:
    if kind in _REFUSED:
        return invalid(path, _REFUSED[kind])
    if kind.endswith(("_tool_use", "_tool_result")):
        return Unsupported(f"blocks of server tools ({shown(kind)})").error(path)
    allowed = ", ".join(each for each in _ALLOWED[holder] if each != "image")
    problem = f"{shown(kind)} blocks are not supported in {holder} content. Send only: {allowed}."
    return invalid(path, problem)
