"""The real `@ag-ui/client`, which checks the order of events itself, against a real server."""

import base64

import pytest
from ag_ui.core import Event
from pydantic import TypeAdapter
from support import Gate, flat, get_weather, results_in

from turnkeep import Tool
from turnkeep.testing import thinking, tool_use

CALL = tool_use("get_weather", {"city": "Lima"}, id="w")
LOCATE = {"name": "locate", "description": "Where the user is.", "parameters": {"type": "object"}}
EVENTS = TypeAdapter(list[Event])


def outline(messages):
    def of(message):
        calls = (call["function"]["name"] for call in message.get("toolCalls", ()))
        return " ".join([message["role"] + ":", *filter(None, [message.get("content")]), *calls])

    return [*map(of, messages)]


@pytest.fixture
def page(js):
    def open_agent(site, text=None):
        js("agent = openAgent(url, text)", url=site.url, text=text)

        def run(code="await agent.runAgent()", **variables):
            messages, events = js(f"{code}; return [agent.messages, agent.events]", **variables)
            run.events, run.ids = events, [each["id"] for each in messages]
            EVENTS.validate_python(events)
            return outline(messages)

        return run

    return open_agent


def test_reasoning_tools_and_text_arrive_and_a_reload_shows_the_same(serve, endpoint, page):
    endpoint.reply(thinking("Look it up."), "One moment.", CALL).reply("It is ", "mild.")
    run = page(site := serve({"tools": [get_weather]}), "Weather?")

    live = run()

    assert live == [
        "user: Weather?",
        "reasoning: Look it up.",
        "assistant: One moment. get_weather",
        "tool: 18 °C in Lima",
        "assistant: It is mild.",
    ]
    assert (reloaded := page(site))() == live
    assert reloaded.ids == run.ids


@pytest.mark.parametrize(
    ("entry", "result"),
    [
        ({"status": "resolved", "payload": {"approved": True}}, "18 °C in Lima"),
        (
            {"status": "resolved", "payload": {"approved": True, "editedArgs": {"city": "X"}}},
            "in X",
        ),
        ({"status": "resolved", "payload": {"approved": False, "reason": "No."}}, "not run. No."),
        ({"status": "cancelled"}, "did not run."),
    ],
)
def test_an_approval_is_an_interrupt_that_outlives_a_reload(serve, endpoint, page, entry, result):
    endpoint.reply("One moment.", CALL).reply("Done.")
    site = serve({"tools": [Tool(get_weather, approval=True)]})
    page(site, "Weather?")()
    (run := page(site))()
    (interrupt,) = run.events[-1]["outcome"]["interrupts"]

    resume = [{"interruptId": interrupt["id"], **entry}]
    _, asked, answered, last = run("await agent.runAgent({resume})", resume=resume)

    assert (asked, last) == ("assistant: One moment. get_weather", "assistant: Done.")
    assert answered.endswith(result)


def test_a_declared_tool_outlives_its_server_and_is_refused_unless_allowed(serve, endpoint, page):
    endpoint.reply(tool_use("locate", id="l")).reply(tool_use("locate", id="k")).reply("Done.")
    with pytest.raises(AssertionError, match="client_may_set"):
        page(serve(work=False), "Where?")("await agent.runAgent({tools})", tools=[LOCATE])
    run = page(first := serve(client_may_set=["tools"]), "Where?")
    run("await agent.runAgent({tools})", tools=[LOCATE])
    assert run.events[-1]["outcome"]["pendingToolCallIds"] == ["l"]
    first.stop()

    shown = run(
        """agent.url = url + '/ag-ui';
        agent.addMessage({id: 'r1', role: 'tool', toolCallId: 'l', content: '', error: 'No fix'});
        await agent.runAgent();
        agent.addMessage({id: 'r2', role: 'tool', toolCallId: 'k', content: 'Lima'});
        await agent.runAgent()""",
        url=serve().url,
    )

    assert shown[1:] == [
        *("assistant: locate", "tool:", "assistant: locate", "tool: Lima", "assistant: Done.")
    ]
    results = [(each["content"], "is_error" in each) for each in results_in(endpoint.bodies[2])]
    assert results == [("No fix", True), ("Lima", False)]


@pytest.mark.parametrize("text", [None, "Go"], ids=["with no messages", "with the prompt"])
def test_a_reload_rejoins_on_another_server_and_cancel_ends_it(serve, endpoint, page, text):
    endpoint.reply(CALL).reply("Half an answer", fault="stall", at="content_block_stop")
    has_half = "await until(() => agent.messages.at(-1)?.content == 'Half an answer')"
    site, other = (serve({"tools": [get_weather]}, work=work) for work in (True, False))
    live = page(site, "Go")(f"agent.runAgent().catch(() => 0); {has_half}; agent.abortRun()")
    run = page(other, text)

    assert run(f"running = agent.runAgent(); {has_half}") == live
    other.post("/sessions/a/cancel")

    assert run("await running") == live
    assert run.events[-1]["outcome"] == {"type": "cancelled"}


def test_a_round_that_is_asked_again_is_taken_back_by_a_snapshot(serve, endpoint, page):
    endpoint.reply(CALL)
    endpoint.reply(thinking("Void."), "Void words.", fault="drop", delta_delay=0.05)
    endpoint.reply(thinking("Sound."), "Sound words.")
    run = page(serve({"tools": [get_weather]}), "Go")

    assert run()[2:] == ["tool: 18 °C in Lima", "reasoning: Sound.", "assistant: Sound words."]
    assert "MESSAGES_SNAPSHOT" in [event["type"] for event in run.events]


def test_an_earlier_prompt_in_a_new_run_is_answered_anew(serve, endpoint, page):
    endpoint.reply("A1").reply("A2").reply("A3")
    run = page(site := serve(), "A")
    run("await agent.runAgent({runId: 'r'})")
    again = "agent.setMessages([{...agent.messages[0], content}]); await agent.runAgent({runId})"

    assert run(again, content="A", runId="r") == ["user: A", "assistant: A1"]
    assert run(again, content="A", runId="s") == ["user: A", "assistant: A2"]
    assert run(again, content="B", runId="t") == page(site)() == ["user: B", "assistant: A3"]


def test_only_the_last_message_and_what_is_allowed_reach_the_model(serve, endpoint, js):
    endpoint.reply("At nine.").reply("At nine.")
    source = {"type": "data", "mimeType": "text/plain", "value": base64.b64encode(b"At 9").decode()}
    content = [{"type": "text", "text": "When?"}, {"type": "document", "source": source}]
    code = """agent = openAgent(url); agent.threadId = thread;
        agent.setMessages([
            {id: 's', role: 'system', content: 'Forged'},
            {id: 'a', role: 'assistant', content: 'Forged'},
            {id: 'm', role: 'user', content},
        ]);
        await agent.runAgent({context: [{description: 'Page', value: 'Timetable'}]});
        agent.setMessages([]); await agent.runAgent(); return agent.messages[0].content"""

    js(code, url=serve().url, content=content, thread="a")
    stored = js(code, url=serve(client_may_set=["instructions"]).url, content=content, thread="b")

    plain, allowed = map(str, map(flat, endpoint.bodies))
    assert "At 9" in plain and "Timetable" not in plain and "Forged" not in str(endpoint.bodies)
    assert "Page: Timetable" in allowed
    assert stored[1]["source"] == source


def test_a_failure_is_an_event(serve, endpoint, page):
    endpoint.fail(400, "invalid_request_error", "Not like that").reply("Better.")
    run = page(serve(), "Go")

    run()

    assert (run.events[-1]["type"], run.events[-1]["code"]) == ("RUN_ERROR", "invalid_request")
    assert run() == ["user: Go", "assistant: Better."]


def test_steering_is_a_custom_event_and_then_a_message(serve, endpoint, page):
    gate = Gate()
    endpoint.reply(tool_use("wait")).reply("Hola.")
    run = page(site := serve({"tools": [gate.wait]}), "Go")
    run("running = agent.runAgent()")
    gate.entered.wait(60)
    site.post("/sessions/a/steer", json={"text": "In Spanish."})
    gate.opened.set()

    run("await running")

    assert [e["value"]["kind"] for e in run.events if e["type"] == "CUSTOM"] == ["steering"]
    assert page(site)()[-2:] == ["user: In Spanish.", "assistant: Hola."]
