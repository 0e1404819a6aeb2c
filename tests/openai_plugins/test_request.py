import base64
from dataclasses import dataclass

import pytest
from reliability.machine import MCP_SERVER, PIXEL
from support import get_weather, results_in

from turnkeep import Attachment, ConfigError, Tool, ToolContext
from turnkeep.testing import Script, thinking, tool_use
from turnkeep.toolsets import McpTools, Workspace

PDF = b"%PDF-1.4 a page"
PNG_URL = f"data:image/png;base64,{base64.b64encode(PIXEL).decode()}"
IMAGE = {"type": "input_image", "image_url": PNG_URL, "detail": "auto"}


@dataclass
class City:
    name: str
    size: int = 0


def outputs_in(body):
    return [item["output"] for item in body["input"] if "output" in item]


@pytest.mark.parametrize(
    ("settings", "reasoning"),
    [
        ({}, {"summary": "auto"}),
        ({"openai_reasoning_effort": "High"}, {"effort": "high", "summary": "auto"}),
        ({"openai_reasoning_summary": "none"}, None),
        ({"model": "gpt-4o"}, None),
        (
            {"openai_request_options": {"reasoning": {"mode": "pro"}}},
            {"summary": "auto", "mode": "pro"},
        ),
    ],
)
def test_reasoning_is_asked_only_of_models_that_have_it(
    endpoint, make_session, settings, reasoning
):
    endpoint.reply("Hello")

    make_session(system=["Be brief.", "Be kind."], **settings).send("Hi")

    assert endpoint.bodies[0].get("reasoning") == reasoning
    assert endpoint.bodies[0]["instructions"] == "Be brief.\n\nBe kind."


@pytest.mark.parametrize(
    ("choice", "sent"),
    [("any", "required"), ("get_weather", {"type": "function", "name": "get_weather"})],
)
def test_forced_choice_holds_for_the_first_request(endpoint, make_session, choice, sent):
    endpoint.reply(tool_use("get_weather", {"city": "Oslo"})).reply("Done")

    make_session(tools=[get_weather]).send("Go", tool_choice=choice)

    assert [body.get("tool_choice") for body in endpoint.bodies] == [sent, None]
    assert endpoint.bodies[0]["tools"][0]["strict"] is False


def test_results_go_in_the_order_of_the_calls_and_errors_say_so(endpoint, make_session):
    calls = [tool_use("outside", id=""), tool_use("get_weather", {"city": "A"}, id="")]
    endpoint.reply(*calls, tool_use("get_weather", '{"city": ')).reply("Done")
    session = make_session(tools=[get_weather, Tool(name="outside")])
    session.send("Go")

    session.resume(results={session.pending[0].call_id: "Late"})

    late, weather, broken = outputs_in(endpoint.bodies[1])
    assert (late, weather) == ("Late", "18 °C in A") and broken.startswith("Error: The arguments")


def test_repaired_arguments_run_and_go_back_as_they_came(endpoint, make_session):
    endpoint.reply(tool_use("get_weather", '{"city": "A\nB"}')).reply("Done")

    make_session(tools=[get_weather]).send("Go")

    assert outputs_in(endpoint.bodies[1]) == ["18 °C in A\nB"]
    assert endpoint.bodies[1]["input"][1]["arguments"] == '{"city": "A\nB"}'


def test_attachments_are_sent_listed_and_can_be_removed(endpoint, session):
    endpoint.reply("One").reply("Two")
    given = [PIXEL, Attachment("paper", PDF), Attachment("a.txt", "é\r\n".encode("utf-16"))]

    session.send("Look", attachments=given)
    image, paper, _ = session.assets.list()
    assert session.assets.read(paper["id"]) == PDF and session.messages[0]["content"] == "Look"
    session.assets.remove(image["id"])
    session.send("And?")

    first, second = (body["input"][0]["content"] for body in endpoint.bodies)
    data = f"data:application/pdf;base64,{base64.b64encode(PDF).decode()}"
    assert first[:2] == [IMAGE, {"type": "input_file", "filename": "paper.pdf", "file_data": data}]
    assert [part["text"] for part in first[2:]] == [
        '<document name="a.txt">\né\n\n</document>',
        "Look",
    ]
    assert second[:2] == first[1:3] and "[image removed]" in second[2]["text"]


def test_images_from_tools_reach_the_model_here_and_after_a_switch(
    endpoint, scripted_endpoint, make_session, tmp_path
):
    data = PNG_URL.partition(",")[2]
    content = [{"type": "text", "text": "A dot"}, {"mimeType": "image/png", "data": data}]
    calls = [
        tool_use("mcp__remote__echo", {"result": {"content": content}}),
        tool_use("read", {"path": "dot.png"}),
    ]
    (tmp_path / "dot.png").write_bytes(PIXEL)
    endpoint.reply(*calls).reply("Done")
    scripted_endpoint.reply("Seen")

    with McpTools({"remote": MCP_SERVER | {"cwd": str(tmp_path)}}) as mcp:
        session = make_session(
            tools=[*mcp.tools, *Workspace(tmp_path).tools], approve=lambda _: True
        )
        session.send("Go")
        session.send("And?", provider="anthropic", **scripted_endpoint.config)

    assert outputs_in(endpoint.bodies[1]) == [
        [{"type": "input_text", "text": "A dot"}, IMAGE],
        [IMAGE],
    ]
    results = results_in(scripted_endpoint.bodies[0])
    assert [each["content"][-1]["source"]["data"] for each in results] == [data, data]


def test_schema_is_enforced_where_it_can_be_and_else_a_tool_stands_in(endpoint, session):
    endpoint.reply('{"name": "Oslo", "size": 1}').reply(
        tool_use("final_answer", {"value": {"a": 1}})
    )

    assert session.send("Go", output=City).output == City("Oslo", 1)
    assert session.send("Go", output=dict[str, dict[str, int]]).output == {"value": {"a": 1}}

    form = endpoint.bodies[0]["text"]["format"]
    assert (form["strict"], form["schema"]["required"]) == (True, ["name", "size"])
    assert form["schema"]["additionalProperties"] is False and "text" not in endpoint.bodies[1]


def test_another_endpoint_gets_no_reasoning_and_no_item_id(endpoint, session):
    endpoint.reply(thinking("Hm"), "One", tool_use("unknown", id="x" * 64)).reply("Two").reply("3")
    session.send("Hi")

    session.send("And?", base_url=endpoint.url.replace("127.0.0.1", "localhost"))

    assert [item.keys() & {"id", "summary"} for item in endpoint.bodies[2]["input"]] == [set()] * 6


def test_summary_stands_in_for_old_turns_when_the_window_overflows(endpoint, session):
    endpoint.responder = lambda request: Script(
        ["The gist." if b"only the summary" in request.data else "Fine"]
    )
    session.extend([{"role": "system", "content": "Be kind."}])
    session.send("Old " * 500)
    endpoint.context_window = 700

    assert session.send("New " * 200).text == "Fine"

    system, summary, prompt = (item["content"] for item in endpoint.bodies[-1]["input"])
    assert (system, prompt) == ("Be kind.", "New " * 200) and "The gist." in summary


@pytest.mark.parametrize("view", ["messages", "native_messages"])
def test_history_can_be_extended_into_another_session(endpoint, make_agent, view):
    endpoint.reply(thinking("Hm"), tool_use("get_weather", {"city": "A"})).reply("Done").reply("Ok")
    agent = make_agent(tools=[get_weather])
    first, second = agent.session(), agent.session()
    first.send("Go")

    second.extend(getattr(first, view))
    second.send("And?")

    assert outputs_in(endpoint.bodies[2]) == ["18 °C in A"]
    assert [m["content"] for m in second.messages[:4]] == [m["content"] for m in first.messages]


@pytest.mark.parametrize(
    "message",
    [
        {"role": "user", "content": " "},
        {"role": "user", "content": [{"type": "text"}]},
        {"role": "robot", "content": "Hi"},
        {"role": "tool", "content": "Hi"},
        {"role": "assistant", "content": [{"type": "function_call"}]},
    ],
)
def test_malformed_message_is_not_added(session, message):
    with pytest.raises(ConfigError, match=r"messages\[1\] is invalid"):
        session.extend([{"role": "user", "content": "Hi"}, message])


def test_exported_session_goes_on_with_its_reasoning(endpoint, make_agent, tmp_path):
    endpoint.reply(thinking("Hm"), tool_use("get_weather", {"city": "A"})).reply("Done").reply("Ok")
    first, second = (
        make_agent(tools=[get_weather]),
        make_agent(tools=[get_weather], store=tmp_path / "other.db"),
    )
    first.session("trip").send("Go", attachments=[PIXEL])

    second.sessions.import_(first.sessions.export("trip")).send("And?")

    assert endpoint.bodies[2]["input"][:4] == endpoint.bodies[1]["input"]


def test_words_for_one_turn_only_add_to_the_request(endpoint, make_session):
    def look(context: ToolContext) -> str:
        context.tell("Mind the gap.")
        return "Seen"

    endpoint.reply(tool_use("look")).reply("Done")

    make_session(tools=[look]).send("Go", instructions="It is noon.")

    first, second = (body["input"] for body in endpoint.bodies)
    assert "It is noon." in str(first) and second[: len(first)] == first
    assert second[-2]["output"] == "Seen" and "Mind the gap." in second[-1]["content"]
