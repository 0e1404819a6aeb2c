"""Smaller copies of images, for the clouds that need them."""

import base64

from anthropic_plugins.content.blocks import media_blocks
from turnkeep.core import images
from turnkeep.core.errors import ConfigError
from turnkeep.core.events import NoticeEvent
from turnkeep.core.fitter import encoded
from turnkeep.core.messages import Native
from turnkeep.core.parts import text_block
from turnkeep.core.plugins import RequestState
from turnkeep.util.limits import MIB

SMALL_IMAGE_PLATFORMS = ("aws.bedrock", "gcp.vertex_ai")
_MAX_CLOUD_IMAGE_BYTES = 5 * MIB


def fit_for_cloud(state: RequestState) -> None:
    """Bedrock and Vertex take smaller images than are stored, so they get smaller copies."""
    messages = state["request"]["payload"]["messages"]
    for at, message in enumerate(messages):
        if any(map(_is_too_large, media_blocks(message["content"]))):
            messages[at] = message | {"content": _fitted(state, message["content"])}


def _is_too_large(block: Native) -> bool:
    source = block.get("source") if block["type"] == "image" else None
    return isinstance(source, dict) and len(str(source.get("data"))) > _MAX_CLOUD_IMAGE_BYTES


def _fitted(state: RequestState, content: list[Native]) -> list[Native]:
    blocks = []
    for block in content:
        if block["type"] == "tool_result" and isinstance(block.get("content"), list):
            blocks.append(block | {"content": _fitted(state, block["content"])})
        elif _is_too_large(block):
            copies, data = state["cache"].setdefault("smaller_images", {}), block["source"]["data"]
            if data not in copies:
                copies[data] = _smaller(state, block)
            blocks += copies[data]
        else:
            blocks.append(block)
    return blocks


def _smaller(state: RequestState, image: Native) -> list[Native]:
    history = state["history"]
    try:
        fitted = images.fit(base64.b64decode(image["source"]["data"]), _MAX_CLOUD_IMAGE_BYTES)
    except ValueError as error:
        if image in media_blocks(history.entries[history.last_prompt].message["content"]):
            raise ConfigError(f"Cannot send the image to this cloud: {error}.") from None
        words, blocks = f"An image was left out: {error}.", []
    else:
        words = "An image was compressed to fit this cloud's limit of 5 MB."
        blocks = [image | {"source": encoded(fitted.data, fitted.media_type)}]
    state["notices"].append(NoticeEvent("attachment", words))
    return [*blocks, text_block(f"[{words}]")]
