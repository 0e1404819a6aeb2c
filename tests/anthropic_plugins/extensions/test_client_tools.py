"""Anthropic's typed client tools, and the SDK's tool objects."""

from typing import get_args, get_type_hints

import anthropic
import pytest
from anthropic.lib.tools import ToolError
from anthropic.tools.memory import (
    BetaAsyncLocalFilesystemMemoryTool,
    BetaLocalFilesystemMemoryTool,
)
from anthropic.types import AnthropicBetaParam, ToolUnionParam
from anthropic.types.beta import BetaToolUnionParam
from pydantic import TypeAdapter
from support import results_in

from turnkeep import Tool
from turnkeep.testing import tool_use

SCREEN = {"display_width_px": 1024, "display_height_px": 768}


def shape_of(tool, union):
    """The SDK's type for a tool, which must have each of its keys. None if the union has none."""
    for shape in get_args(union):
        if f"'{tool.get('type', 'custom')}'" in str(get_type_hints(shape).get("type")):
            assert TypeAdapter(shape).validate_python(tool).keys() == tool.keys()
            return shape
    return None


def assert_as_the_sdk_has_it(request):
    betas = {*request.betas} & {*get_args(get_args(AnthropicBetaParam)[1])}
    for tool in request.body["tools"]:
        assert shape_of(tool, BetaToolUnionParam)
        is_stable = shape_of(tool, ToolUnionParam) is not None
        assert any(beta.startswith("computer-use") for beta in betas) != is_stable


@pytest.mark.parametrize(
    ("definition", "beta"),
    [
        ({"type": "bash_20250124", "name": "bash"}, None),
        ({"type": "bash_20241022", "name": "bash"}, "2024-10-22"),
        ({"type": "text_editor_20241022", "name": "str_replace_editor"}, "2024-10-22"),
        ({"type": "text_editor_20250124", "name": "str_replace_editor"}, None),
        (
            {
                "type": "text_editor_20250728",
                "name": "str_replace_based_edit_tool",
                "max_characters": 9000,
                "strict": True,
            },
            None,
        ),
        ({"type": "computer_20241022", "name": "computer", **SCREEN}, "2024-10-22"),
        ({"type": "computer_20250124", "name": "computer", **SCREEN}, "2025-01-24"),
        ({"type": "computer_20251124", "name": "computer", **SCREEN}, "2025-11-24"),
    ],
    ids=lambda each: each["type"] if isinstance(each, dict) else "",
)
def test_a_typed_tool_is_sent_as_given_with_its_beta(endpoint, make_agent, definition, beta):
    def run(command: str) -> str:
        """A description, which a typed tool must not have."""
        return f"Ran {command}"

    endpoint.reply(tool_use(definition["name"], {"command": "view"})).reply("Done.")
    make_agent(tools=[Tool(run, definition=definition)]).session().send("Go.")

    request = endpoint.requests[1]
    assert_as_the_sdk_has_it(request)
    assert request.body["tools"] == [definition]
    assert beta is None or f"computer-use-{beta}" in request.betas
    assert results_in(request.body)[0]["content"] == "Ran view"


def test_a_computer_tool_that_is_added_later_brings_its_beta(endpoint, make_session):
    computer = {"type": "computer_20251124", "name": "computer", **SCREEN}
    for tools in ([], [computer], []):
        endpoint.reply("Hello.")
        make_session(tools=[{"type": "bash_20250124", "name": "bash"}, *tools]).send("Hello.")

    has_beta = ["computer-use-2025-11-24" in request.betas for request in endpoint.requests]
    assert has_beta == ["computer_20251124" in str(body) for body in endpoint.bodies]
    assert has_beta[1]


def test_the_computer_toolset_has_no_name_and_its_members_reach_one_function(
    endpoint, make_session
):
    definition = {"type": "computer_toolset_20260801"}
    computer = Tool(lambda **given: given, name="computer", definition=definition)
    endpoint.reply(tool_use("type", {"text": "Hi"}) | {"toolset_name": "computer"})
    endpoint.reply("Done.").reply("Still here.")

    make_session(tools=[computer]).send("Go.")
    make_session(tools=[computer, {"type": "bash_20250124", "name": "bash"}]).send("Again.")

    assert_as_the_sdk_has_it(endpoint.requests[1])
    [result] = results_in(endpoint.bodies[1])
    assert result["toolset_name"] == "computer"
    assert result["content"] == '{"text": "Hi", "action": "type"}'


async def test_an_async_tool_of_the_sdk_is_awaited_and_may_fail(endpoint, make_agent):
    @anthropic.beta_async_tool
    async def halve(n: int) -> str:
        """Halve an even number."""
        if n % 2:
            raise ToolError("It is odd.")
        return str(n // 2)

    endpoint.reply(*(tool_use("halve", {"n": n}) for n in (4, 3, "x"))).reply("Done.")
    await make_agent(tools=[halve]).session().asend("Go.")

    assert_as_the_sdk_has_it(endpoint.requests[0])
    assert endpoint.bodies[0]["tools"] == [halve.to_dict()]
    done, odd, wrong = results_in(endpoint.bodies[1])
    assert done["content"] == "2" and "It is odd." in odd["content"]
    assert odd["is_error"] and wrong["is_error"]


@pytest.mark.parametrize(
    "kind", [BetaLocalFilesystemMemoryTool, BetaAsyncLocalFilesystemMemoryTool]
)
def test_the_sdks_memory_classes_keep_their_files(endpoint, make_agent, tmp_path, kind):
    note = {"path": "/memories/a.txt"}
    endpoint.reply(tool_use("memory", {"command": "create", "file_text": "Likes tea.", **note}))
    endpoint.reply(tool_use("memory", {"command": "view", **note})).reply("Done.")

    make_agent(tools=[kind(str(tmp_path))]).session().send("Go.")

    assert_as_the_sdk_has_it(endpoint.requests[0])
    assert "Likes tea." in results_in(endpoint.bodies[2])[1]["content"]
