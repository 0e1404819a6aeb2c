"""A change of system prompt or tools, said as a new message so that the prefix stays as it is."""

from anthropic_plugins.blocks import text_block
from anthropic_plugins.schemas import wire_tool
from turnkeep.core.jsonio import Json
from turnkeep.core.messages import Native

INLINE_TOOLS_BETA = "inline-tools-2026-09-15"


def system_texts(setup: Json) -> list[str]:
    return [fragment["text"] for fragment in setup["system"]]


def text_changes(told: Json, wanted: Json) -> list[Native]:
    before, after = system_texts(told), system_texts(wanted)
    if after[: len(before)] == before:
        return [text_block(text) for text in after[len(before) :]]
    if not after:
        return [text_block("All earlier system instructions are withdrawn.")]
    return [
        text_block("These instructions replace all earlier system instructions."),
        *map(text_block, after),
    ]


def tool_changes(told: Json, wanted: Json, can_enforce: bool) -> list[Native]:
    before, after = (
        {tool["name"]: wire_tool(tool, can_enforce) for tool in each["tools"]}
        for each in (told, wanted)
    )
    removals = [
        {"type": "tool_removal", "tool": {"type": "tool_reference", "name": name}}
        for name in before
        if name not in after
    ]
    additions = [
        {"type": "tool_addition", "tool": {"type": "tool_definition", "definition": tool}}
        for name, tool in after.items()
        if before.get(name) != tool
    ]
    return [*removals, *additions]
