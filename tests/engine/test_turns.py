import json
import subprocess
import sys

import pytest
from support import assert_append_only, flat, get_weather, within_rounds

from turnkeep import Agent, ConfigError, ProviderError, SessionNotFound, ToolContext
from turnkeep.testing import thinking, tool_use


def script_a_turn(endpoint):
    endpoint.reply(
        thinking("Need it."), "Checking.", tool_use("get_weather", {"city": "Lima"}, id="t1")
    )
    endpoint.reply("Mild.")


def test_turn_runs_its_tool_rounds_and_gives_the_final_answer(endpoint, make_session):
    script_a_turn(endpoint)
    session = make_session(system="Be brief.", tools=[get_weather])

    reply = session.send("Weather in Lima?")

    assert (reply.text, reply.reasoning, reply.stop_reason) == ("Mild.", "Need it.", "end_turn")
    assert reply.messages == session.messages
    assert [(m["role"], m["metadata"]["native_indices"]) for m in reply.messages] == [
        ("user", [0]),
        ("assistant", [1]),
        ("tool", [2]),
        ("assistant", [3]),
    ]
    assert reply.messages[1]["metadata"]["tool_calls"] == [
        {"id": "t1", "name": "get_weather", "input": {"city": "Lima"}}
    ]
    assert_append_only(endpoint.bodies)


async def test_every_way_of_asking_gives_the_same_history(endpoint, make_agent, streaming):
    agent = make_agent(tools=[get_weather], streaming=streaming)
    sessions = [
        agent.session(),
        agent.session("b"),
        await agent.asession("c"),
        await agent.asession(),
    ]
    for _ in sessions:
        script_a_turn(endpoint)

    sessions[0].send("Hi")
    sync_events = list(within_rounds(sessions[1].stream("Hi")))
    await sessions[2].asend("Hi")
    async_events = [*within_rounds([event async for event in sessions[3].astream("Hi")])]

    assert len({request.data for request in endpoint.requests[1::2]}) == 1
    assert sync_events[:-1] == async_events[:-1]
    kinds = [k for k in dict.fromkeys(event.type for event in sync_events) if k != "tool_input"]
    assert kinds == ["reasoning", "text", "tool_call", "tool_result", "done"]
    assert (
        json.loads(json.dumps([event.to_dict() for event in sync_events]))[-1]["reply"]["text"]
        == "Mild."
    )


def test_rejected_prompt_is_set_aside_and_poisons_nothing(endpoint, session):
    endpoint.fail(400, "invalid_request_error", "prompt is too long").reply("Ok")

    with pytest.raises(ProviderError):
        session.send("Poison")
    session.send("Fine")

    assert [block["text"] for _, block in flat(endpoint.bodies[-1])] == ["Fine"]
    aside = [m for m in session.all_messages() if m["metadata"].get("set_aside")]
    assert (aside[0]["content"], aside[1]["metadata"]["error"]["category"]) == (
        "Poison",
        "too_long",
    )


def test_resume_takes_up_the_set_aside_prompt_in_another_process(endpoint, make_session):
    endpoint.fail(401).reply("Ok")
    with pytest.raises(ProviderError):
        make_session().send("Hi")

    assert make_session().resume().text == "Ok"
    assert endpoint.requests[0].data == endpoint.requests[1].data


def test_resume_after_a_failure_mid_turn_runs_no_tool_again(endpoint, make_session):
    ran = []

    def pay() -> None:
        ran.append(True)

    session = make_session(tools=[pay])
    endpoint.reply(tool_use("pay")).reply("Half", fault="cut").reply("Paid")
    with pytest.raises(ProviderError):
        session.send("Pay")

    assert [session.resume().text, session.resume().text] == ["Paid", "Paid"]
    assert (ran, len(endpoint.requests), len(session.messages)) == ([True], 3, 4)


def test_changing_a_view_changes_no_history(endpoint, session):
    endpoint.reply("One").reply("Two")
    session.send("Hi").messages.clear()

    session.native_messages[1]["content"][0]["text"] = "Edited"
    session.send("Again")

    assert b"Edited" not in endpoint.requests[-1].data


def test_half_a_surrogate_pair_in_a_prompt_is_replaced(endpoint, session):
    endpoint.reply("Ok")

    assert session.send("Hi \ud83d").messages[0]["content"] == "Hi \ufffd"


@pytest.mark.parametrize("prompt", ["", " \n", 5, None])
def test_nothing_to_send_is_refused_before_any_request(endpoint, session, prompt):
    with pytest.raises(ConfigError):
        session.send(prompt)

    assert endpoint.requests == []


@pytest.mark.parametrize(
    "misuse",
    [
        lambda session: session.resume(5),
        lambda session: session.rename(None),
        lambda session: session.last_messages(-1),
    ],
)
def test_argument_of_the_wrong_kind_is_a_config_error(endpoint, session, misuse):
    endpoint.reply("Ok")
    session.send("Hi")

    with pytest.raises(ConfigError):
        misuse(session)


def test_subclass_of_a_number_such_as_numpys_can_be_stored(endpoint, make_session):
    score, rank = type("Score", (float,), {})(0.5), type("Rank", (int,), {})(1)
    session = make_session(system=[{"text": "A fact.", "score": score, "rank": rank}])
    endpoint.reply("Ok")

    session.send("Hi")

    assert make_session().system == [{"text": "A fact.", "score": 0.5, "rank": 1}]


def test_session_with_an_id_needs_a_store():
    with pytest.raises(ConfigError, match="needs a store"):
        Agent().session("trip")


def test_missing_session_is_not_created_unasked(make_agent):
    with pytest.raises(SessionNotFound):
        make_agent().session("missing", create=False)


def test_derived_agent_shares_the_store_and_changes_only_what_it_names(endpoint, make_agent):
    endpoint.reply("Ok")
    agent = make_agent(system="Base", max_tokens=100)

    agent.derive(system="Tenant", api_key="sk-tenant-key").session("t").send("Hi")

    request = endpoint.requests[0]
    assert (request.body["system"], request.body["max_tokens"]) == ("Tenant", 100)
    assert request.headers["authorization"] == "Bearer sk-tenant-key"
    assert [each["id"] for each in agent.sessions.list()] == ["t"]


def test_resumed_turn_keeps_its_own_settings_and_the_next_turn_does_not(endpoint, make_session):
    endpoint.fail(401).fail(401).reply("Ok").reply("Ok")
    with pytest.raises(ProviderError):
        make_session().send("Hi", model="claude-haiku-4-5", max_tokens=5555)
    with pytest.raises(ProviderError):
        make_session().resume()

    (session := make_session(max_tokens=9)).resume(max_tokens=7)
    session.send("Next")

    sent = [(body["model"], body["max_tokens"]) for body in endpoint.bodies[1:]]
    assert sent == [("claude-haiku-4-5", 5555), ("claude-haiku-4-5", 7), (endpoint.model, 9)]


def test_turn_with_its_own_key_never_resumes_under_another(endpoint, session, make_session):
    endpoint.fail(402).reply("7")
    with pytest.raises(ProviderError):
        session.send("How many?", api_key="sk-tenant-1234", output=int)

    with pytest.raises(ConfigError, match="own api_key"):
        make_session().resume()
    with pytest.raises(ConfigError, match="own api_key"):
        session.resume(base_url=f"{endpoint.url}/elsewhere")

    assert session.resume().output == 7
    assert endpoint.requests[1].headers["authorization"] == "Bearer sk-tenant-1234"
    assert "sk-tenant-1234" not in json.dumps(session.native_messages)


def test_send_that_stores_no_prompt_does_not_cost_a_resume_its_context(
    endpoint, make_session, tmp_path
):
    def whoami(context: ToolContext[str]) -> str:
        return context.value

    session = make_session(tools=[whoami])
    endpoint.fail(404).reply(tool_use("whoami")).reply("Ok")
    with pytest.raises(ProviderError):
        session.send("Who am I?", context="Ada")
    with pytest.raises(ConfigError):
        session.send("Look", attachments=[tmp_path / "missing"])

    assert session.resume().messages[2]["content"] == "Ada"


async def test_removal_made_after_a_cancel_waits_for_it_and_outlasts_a_failed_resume(
    endpoint, session
):
    endpoint.reply("Read").reply("Stalls", fault="stall").fail(404).reply("Ok")
    await session.asend("Read this", attachments=[b"Private"])
    [asset] = await session.assets.alist()
    stream = session.astream("Go on")
    await anext(stream)

    stream.cancel()
    await session.assets.aremove(asset["id"])
    with pytest.raises(ProviderError):
        await session.aresume()
    await session.asend("Next")

    assert b"Private" not in endpoint.requests[-1].data


def test_send_of_none_does_not_give_the_last_answer_again(endpoint, session):
    endpoint.reply("Stale")
    session.send("Hi")

    with pytest.raises(ConfigError, match="empty"):
        session.send(None)


def test_first_turn_works_in_a_thread_that_outlives_the_main_one(endpoint):
    endpoint.reply("Late")
    program = f"""
import threading, turnkeep
session = turnkeep.Agent(**{endpoint.config}).session()
work = lambda: threading.main_thread().join() or print(session.send("Hi").text)
threading.Thread(target=work).start()
"""

    assert subprocess.check_output([sys.executable, "-c", program], text=True) == "Late\n"


@pytest.mark.parametrize(
    ("key", "is_kept"), [("sk-real-key-0123456789", False), ("lm-studio", True)]
)
def test_real_key_in_a_prompt_is_redacted_and_a_placeholder_is_not(
    endpoint, make_session, key, is_kept
):
    endpoint.reply("Ok")

    make_session(api_key=key).send(f"KEY={key}", attachments=[f"KEY={key}".encode()])

    assert endpoint.requests[0].data.count(key.encode()) == 2 * is_kept


def test_default_max_tokens_leaves_room_for_the_input_in_a_small_window(endpoint, make_session):
    endpoint.models = [{"id": "small", "max_model_len": 8192}]
    endpoint.reply("Ok")

    make_session(model="small", profile="generic").send("word " * 2000)

    assert 4000 < endpoint.bodies[0]["max_tokens"] < 8192 - 2500
