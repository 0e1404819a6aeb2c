"""What the clouds and DeepSeek refuse, beyond what Anthropic's own host does."""

import re
from collections.abc import Collection, Iterator

from turnkeep.testing.blocks import all_blocks, blocks_of
from turnkeep.testing.rules.headers import is_on
from turnkeep.testing.rules.schemas import enforced_schemas
from turnkeep.util.jsonio import Json

CLOUDS = ("bedrock", "bedrock-mantle", "vertex", "foundry")
_MAX_ENCODED_BYTES = 5 * 2**20


def cloud_problems(body: Json, betas: Collection[str], cloud: str) -> Iterator[str]:
    if is_on(betas, "inline-tools"):
        yield "invalid beta flag"
    is_older = re.search(r"claude-[a-z]+-4-[56]", body["model"])
    lacks_schemas = cloud == "bedrock-mantle" or (cloud == "bedrock" and not is_older)
    strict, output = enforced_schemas(body)
    if lacks_schemas and (strict or output):
        yield f"{'output_config.format' if output else 'strict'}: Extra inputs are not permitted"
    for path, block in all_blocks(body) if cloud != "foundry" else ():
        size = len(block["source"].get("data", "")) if block["type"] == "image" else 0
        if size > _MAX_ENCODED_BYTES:
            yield f"{path}.image.source.base64: image exceeds 5 MB maximum: {size} bytes"


def deepseek_problems(body: Json) -> Iterator[str]:
    if body.get("thinking", {}).get("type") == "disabled":
        return
    for message in body["messages"]:
        kinds = {block["type"] for block in blocks_of(message["content"])}
        if "tool_use" in kinds and "thinking" not in kinds:
            yield "The `content[].thinking` in the thinking mode must be passed back to the API."
