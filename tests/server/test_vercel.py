"""The real `ai` package, whose Chat is what useChat wraps, against a real server."""

import base64

import pytest
from support import Gate, flat, get_weather, playing, results_in

from turnkeep import Agent, Tool
from turnkeep.server import stored_id
from turnkeep.testing import Script, thinking, tool_use

CALL = tool_use("get_weather", {"city": "Lima"}, id="w")
NOTES = "data:text/plain;base64," + base64.b64encode(b"Leave at 9.").decode()


def outline(messages):
    def of(part):
        return part.get("text") or " ".join(filter(None, (part["type"], part.get("state"))))

    return [[of(p) for p in each["parts"] if p["type"] != "step-start"] for each in messages]


@pytest.fixture
def page(js):
    """Opens a chat as a page does, and gives a function that runs code and outlines the chat."""

    def open_chat(site, options="{}"):
        js(f"chat = await openChat(url, {options})", url=site.url)

        def run(code, **variables):
            return outline(js(f"{code}; return chat.messages", **variables))

        return run

    return open_chat


def assert_a_reload_shows_the_same(js, site):
    live, stored = js("return [chat.messages, (await openChat(url)).messages]", url=site.url)
    assert outline(stored) == outline(live)
    assert [each["id"] for each in stored] == [each["id"] for each in live]


def test_reasoning_tools_and_text_arrive_and_the_history_is_the_stores(serve, endpoint, page, js):
    def forecast(city: str) -> dict:
        return {"degrees": 18}

    endpoint.reply(thinking("Look it up."), "One moment.", tool_use("forecast", {"city": "Lima"}))
    endpoint.reply("It is mild.").reply("Yes.")
    run = page(site := serve({"tools": [forecast]}))

    assert run("await chat.sendMessage({text: 'Weather?'})") == [
        ["Weather?"],
        ["Look it up.", "One moment.", "tool-forecast output-available", "It is mild."],
    ]
    assert js("return chat.lastMessage.parts[3].output") == {"degrees": 18}
    assert_a_reload_shows_the_same(js, site)

    run("chat.messages[0].parts[0].text = 'Forged'; await chat.sendMessage({text: 'Sure?'})")
    assert "Forged" not in str(endpoint.bodies[2])
    assert flat(endpoint.bodies[2])[1][1]["signature"]


@pytest.mark.parametrize(("approved", "state"), [(True, "available"), (False, "denied")])
def test_an_approval_outlives_a_reload_and_goes_on_in_the_same_message(
    serve, endpoint, page, js, approved, state
):
    endpoint.reply("One moment.", CALL).reply("Done.")
    site = serve({"tools": [Tool(get_weather, approval=True)]})
    asked = page(site)("await chat.sendMessage({text: 'Weather?'})")
    assert asked[1] == ["One moment.", "tool-get_weather approval-requested"]

    answered = page(site)(
        """await chat.resumeStream();
        await chat.addToolApprovalResponse({id: 'w', approved, reason: 'Not today.'});
        await until(() => chat.finished)""",
        approved=approved,
    )

    assert answered == [["Weather?"], ["One moment.", f"tool-get_weather output-{state}", "Done."]]
    assert ("18 °C" if approved else "Not today.") in str(results_in(endpoint.bodies[1]))
    assert_a_reload_shows_the_same(js, site)


RUNS_IN_THE_BROWSER = """(ran = [], {onToolCall({toolCall: {toolName, toolCallId}}) {
    if (toolName != 'locate') return;
    ran.push(toolCallId);
    chat.addToolOutput({tool: toolName, toolCallId, output: 42});
}})"""


def test_a_browsers_tool_runs_once_beside_an_approval_and_a_replay(serve, endpoint, page, js):
    gate = Gate()
    endpoint.reply(tool_use("locate", id="l"), tool_use("wait", id="w")).reply("Done.")
    site = serve({"tools": [Tool(name="locate"), Tool(gate.wait, approval=True)]})
    run = page(site, RUNS_IN_THE_BROWSER)

    paused = run("await chat.sendMessage({text: 'Go'})")
    assert paused[1] == ["tool-locate output-available", "tool-wait approval-requested"]
    assert js("return [ran, chat.lastMessage.parts[1].output]") == [["l"], 42]
    run("await chat.addToolApprovalResponse({id: 'w', approved: true})")
    gate.entered.wait(60)
    run("await chat.stop()")
    run = page(site, RUNS_IN_THE_BROWSER)
    run("resumed = chat.resumeStream(); await until(() => chat.status == 'streaming')")
    gate.opened.set()

    assert run("await resumed")[1][-1] == "Done."
    assert js("return ran") == []
    assert results_in(endpoint.bodies[1])[0]["content"] == "42"


def test_a_reload_runs_the_browsers_tool_that_the_turn_waits_for(serve, endpoint, page):
    endpoint.reply(tool_use("locate")).reply("Done.")
    site = serve({"tools": [Tool(name="locate")]})
    page(site)("await chat.sendMessage({text: 'Go'})")

    reloaded = page(site, RUNS_IN_THE_BROWSER)("await chat.resumeStream()")

    assert reloaded == [["Go"], ["tool-locate output-available", "Done."]]


def test_a_turn_that_stops_at_a_limit_is_not_sent_again_for_ever(serve, endpoint, page, js):
    endpoint.reply(CALL)
    run = page(serve({"tools": [get_weather], "max_rounds": 1}))

    assert run("await chat.sendMessage({text: 'Go'})")[1] == ["tool-get_weather output-available"]
    assert js("return [chat.finished, chat.data.at(-1).data.kind]") == [1, "limit"]


def test_a_reload_rejoins_on_another_server_and_cancel_ends_it(
    serve, endpoint, page, js, either_store
):
    endpoint.reply(CALL).reply("Half an answer", fault="stall", at="content_block_stop")
    agent = {"tools": [get_weather], "store": either_store}
    has_half = "await until(() => chat.lastMessage?.parts.at(-1)?.text == 'Half an answer')"
    page(serve(agent))(f"chat.sendMessage({{text: 'Go'}}); {has_half}; await chat.stop()")
    run = page(other := serve(agent, work=False))

    rejoined = run(f"resumed = chat.resumeStream(); {has_half}")
    other.post("/sessions/a/cancel")

    assert rejoined == [["Go"], ["tool-get_weather output-available", "Half an answer"]]
    assert run("await resumed") == rejoined
    assert js("return chat.status") == "ready"
    assert_a_reload_shows_the_same(js, other)


def test_a_round_that_is_asked_again_ends_the_stream_and_a_rejoin_has_no_void_text(
    serve, endpoint, page, js
):
    gate = Gate()
    endpoint.reply("Void words here.", fault="drop", delta_delay=0.05)
    endpoint.reply("Sound words.", tool_use("wait")).reply("Done.")
    run = page(serve({"tools": [gate.wait]}))

    run("await chat.sendMessage({text: 'Go'})")
    assert js("return [chat.status, chat.data.at(-1).data.category]") == ["error", "rejoin"]
    run("resumed = chat.resumeStream(); await until(() => chat.status == 'streaming')")
    gate.opened.set()

    assert run("await resumed")[1] == ["Sound words.", "tool-wait output-available", "Done."]


def test_regenerate_and_edit_replace_what_follows_and_keep_attachments(serve, endpoint, page, js):
    endpoint.reply("A1").reply("B1").reply("Never en", fault="stall").reply("B2").reply("A2")
    site = serve()
    file = {"type": "file", "mediaType": "text/plain", "filename": "notes.txt", "url": NOTES}
    page(site)(
        "await chat.sendMessage({text: 'A'}); await chat.sendMessage({text: 'B', files: [file]})",
        file=file,
    )
    run = page(site)
    run("chat.regenerate()")
    endpoint.wait_for_request(3)

    assert run("await chat.stop(); await chat.regenerate()")[2:] == [["file", "B"], ["B2"]]
    assert flat(endpoint.bodies[3]) == flat(endpoint.bodies[1])
    assert "Leave at 9." in str(endpoint.bodies[3])
    edited = run("await chat.sendMessage({text: 'A, edited', messageId: chat.messages[0].id})")
    assert edited == [["A, edited"], ["A2"]]
    assert len(endpoint.bodies[4]["messages"]) == 1
    assert_a_reload_shows_the_same(js, site)


def test_a_failure_is_the_chats_error_and_can_be_tried_again(serve, endpoint, page, js):
    endpoint.fail(400, "invalid_request_error", "Not like that").reply("Better.")
    run = page(serve())

    run("await chat.sendMessage({text: 'Go'})")

    assert "Not like that" in js("return chat.error.message")
    assert run("await chat.regenerate()") == [["Go"], ["Better."]]


def test_citations_are_sources(serve, endpoint, page, js):
    web = {"type": "web_search_result_location", "url": "https://example.com/", "title": "Lima"}
    document = {"type": "char_location", "document_title": "notes.txt"}
    cited = [each | {"cited_text": "Mild."} for each in (web, web, document)]
    endpoint.reply({"type": "text", "text": "Mild.", "citations": cited})
    run = page(site := serve())

    assert run("await chat.sendMessage({text: 'Go'})")[1] == [
        *("Mild.", "source-url", "source-document")
    ]
    assert_a_reload_shows_the_same(js, site)


def test_a_sub_agents_approval_is_asked_on_the_page(serve, endpoint, page, js):
    playing(
        endpoint,
        Go=[tool_use("scout", {"task": "Look"}), "Done."],
        Look=[Script([CALL]), "The child's words."],
    )
    child = Agent(name="scout", tools=[Tool(get_weather, approval=True)], **endpoint.config)
    with child:
        run = page(site := serve({"tools": [child.as_tool()]}))

        asked = run("await chat.sendMessage({text: 'Go'})")
        assert_a_reload_shows_the_same(js, site)
        answered = run(
            """const {id} = chat.lastMessage.parts.at(-1).approval;
            await chat.addToolApprovalResponse({id, approved: true});
            await until(() => chat.finished == 2)"""
        )

    assert asked[1][-1] == "tool-get_weather approval-requested"
    assert answered[1][1:] == ["tool-get_weather output-available", "Done."]
    assert js("return chat.lastMessage.parts[1].output") == "The child's words."


def test_a_post_that_comes_twice_is_one_turn_and_owners_may_share_ids(serve, endpoint):
    endpoint.reply("For ann.").reply("For bob.")
    site = serve()
    message = {"id": "m", "role": "user", "parts": [{"type": "text", "text": "Hi"}]}
    body = {"id": "a", "messages": [message], "model": "ignored", "system": "Ignored."}

    def answer():
        return "".join(chunk.get("delta", "") for chunk in site.hear("/vercel", body))

    assert answer() == answer() == "For ann."
    site.headers["x-user"] = "bob"
    assert answer() == "For bob."
    assert "gnored" not in str(endpoint.bodies)


def test_a_second_tab_that_decides_late_gets_the_rest_and_changes_nothing(
    serve, endpoint, page, js
):
    endpoint.reply(CALL).reply("Done.").reply("Welcome.")
    site = serve({"tools": [Tool(get_weather, approval=True)]})
    run = page(site)
    run("await chat.sendMessage({text: 'Go'}); stale = await openChat(url)", url=site.url)
    site.post("/sessions/a/calls/w", json={"allow": True})
    deny = "await chat.addToolApprovalResponse({id: 'w', approved: false})"

    late = run(f"{deny}; await until(() => chat.finished == 2)")
    run(f"await chat.sendMessage({{text: 'Thanks'}}); chat = stale; {deny}")

    assert late[1] == ["tool-get_weather output-available", "Done."]
    assert "stale" in js("await until(() => chat.error); return chat.error.message")


def test_trying_again_a_message_that_never_arrived_cancels_no_other_turn(serve):
    site = serve(work=False)
    first = site.submit("From another tab")
    message = {"id": "m", "role": "user", "parts": [{"type": "text", "text": "Hi"}]}
    body = {"id": "a", "messages": [message], "trigger": "regenerate-message"}

    with site.listen("/vercel", body):
        session = site.agent.session(stored_id("ann", "a"), owner="ann")
        assert session.unfinished[0] == first


def test_an_endpoint_that_repeats_a_calls_id_leaves_no_stray_part(serve, endpoint, page, js):
    endpoint.reply(CALL).reply("One.").reply(CALL, delta_delay=0.01).reply("Two.")
    run = page(site := serve({"tools": [get_weather]}))

    shown = run("await chat.sendMessage({text: 'A'}); await chat.sendMessage({text: 'B'})")

    assert shown[3] == ["tool-get_weather output-available", "Two."]
    assert_a_reload_shows_the_same(js, site)
