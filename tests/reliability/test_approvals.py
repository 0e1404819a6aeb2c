"""A call that needs approval runs once, and only after a yes, in whichever process."""

import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress

import pytest
from support import assert_append_only, get_weather, results_in

from turnkeep import ConfigError, SessionBusy, Tool
from turnkeep.testing import thinking, tool_use
from turnkeep.tools import calls


@pytest.fixture
def paid():
    return []


@pytest.fixture
def guarded(make_session, paid):
    """Opens the session as a new process would, with a tool that needs approval."""

    def pay(amount: int) -> str:
        paid.append(amount)
        return f"Paid {amount}"

    def make(approval=True, sequential=False, more=(), **options):
        tool = Tool(pay, approval=approval, sequential=sequential)
        return make_session(tools=[tool, get_weather, *more], **options)

    return make


def pay(amount, id="pay1"):
    return tool_use("pay", {"amount": amount}, id=id)


def last_results(endpoint):
    return [result["content"] for result in results_in(endpoint.bodies[-1])]


@pytest.mark.parametrize("kind", ["sync", "async"])
def test_callback_sees_the_call_and_allows_it(endpoint, guarded, paid, kind):
    asked = []

    def approve(call):
        asked.append((call.call_id, call.name, call.input, list(paid)))
        return True

    async def approve_later(call):
        return approve(call)

    endpoint.reply(pay(5)).reply("Done")

    reply = guarded(approve=approve if kind == "sync" else approve_later).send("Pay")

    assert (reply.text, paid, asked) == ("Done", [5], [("pay1", "pay", {"amount": 5}, [])])


@pytest.mark.parametrize("answer", [False, None, "Over budget", "yes", 1])
def test_anything_but_true_denies_and_the_model_sees_the_reason(endpoint, guarded, paid, answer):
    endpoint.reply(pay(5)).reply("Understood")

    guarded(approve=lambda _: answer).send("Pay")

    [result] = results_in(endpoint.bodies[-1])
    assert (paid, result["is_error"], "denied" in result["content"]) == ([], True, True)
    assert not isinstance(answer, str) or answer in result["content"]


def test_callback_that_raises_runs_nothing_and_leaves_the_call_pending(endpoint, guarded, paid):
    endpoint.reply(pay(5))

    with pytest.raises(ZeroDivisionError):
        guarded(approve=lambda _: 1 / 0).send("Pay")

    assert (paid, [call.call_id for call in guarded().pending]) == ([], ["pay1"])


def test_callback_cannot_make_the_call_differ_from_what_is_stored(endpoint, guarded, paid):
    def approve(call):
        call.input["amount"] = 500
        return True

    endpoint.reply(pay(5)).reply("Done")

    guarded(approve=approve).send("Pay")

    assert paid == [5]


def test_predicate_decides_for_each_call_and_one_that_trips_asks(endpoint, guarded, paid):
    session = guarded(approval=lambda call: 100 / call.input["amount"] < 1)
    endpoint.reply(pay(5, "small"), pay(500, "large"), pay(0, "odd"))

    session.send("Pay")

    assert (paid, [call.call_id for call in session.pending]) == ([5], ["large", "odd"])


@pytest.mark.parametrize("spelling", ["13", " 13", "13.0"])
def test_model_cannot_slip_past_a_predicate_by_spelling_a_value_otherwise(
    endpoint, guarded, paid, spelling
):
    endpoint.reply(pay(spelling)).reply("Done")

    guarded(approval=lambda call: call.input["amount"] == 13).send("Pay")

    assert paid == []


def test_nobody_is_asked_about_a_call_that_could_not_run(endpoint, guarded, paid):
    endpoint.reply(pay("much")).reply(pay(5, "cut"), stop_reason="max_tokens")
    session = guarded(approve=lambda _: pytest.fail("asked"))

    assert session.send("Pay").stop_reason == "max_tokens"
    assert (paid, session.pending) == ([], [])


def test_pause_is_durable_and_another_process_decides(endpoint, store, guarded, paid, streaming):
    weather = tool_use("get_weather", {"city": "Oslo"})
    endpoint.reply(thinking("Careful"), pay(5), weather, pay(7, "pay2")).reply("Done")
    decide = f"""
from turnkeep import Agent

session = Agent(store={store!r}, base_url={endpoint.url!r}).session("test", create=False)
for call in session.pending:
    session.decide(call.call_id, call.input["amount"] == 5, "Too much")
"""

    paused = guarded(streaming=streaming).send("Pay")
    subprocess.run([sys.executable, "-c", decide], check=True)
    assert (paused.stop_reason, paid) == ("approval", [])
    reply = guarded(streaming=streaming).resume()

    assert (reply.text, paid) == ("Done", [5])
    first, second, third = last_results(endpoint)
    assert (first, second, "Too much" in third) == ("Paid 5", "18 °C in Oslo", True)
    assert_append_only(endpoint.bodies)


def test_resume_before_every_decision_runs_the_allowed_and_stays_paused(endpoint, guarded, paid):
    endpoint.reply(pay(5), pay(7, "pay2"))
    guarded().send("Pay")
    guarded().decide("pay2", True)

    stops = [guarded().resume().stop_reason for _ in range(2)]

    assert (stops, paid, len(endpoint.requests)) == (["approval"] * 2, [7], 1)


def test_decision_takes_effect_once(endpoint, guarded, paid):
    endpoint.reply(pay(5)).reply("Done")
    guarded().send("Pay")
    guarded().decide("pay1", True)

    for call_id in ("pay1", "unknown"):
        with pytest.raises(ConfigError, match="waits for a decision"):
            guarded().decide(call_id, False)
    with pytest.raises(ConfigError):
        guarded().resume({"pay1": "Paid, I promise"})

    def resume(session):
        with suppress(SessionBusy):
            session.resume()

    with ThreadPoolExecutor() as pool:
        list(pool.map(resume, [guarded() for _ in range(4)]))
    assert (guarded().resume().text, paid) == ("Done", [5])


def test_approval_does_not_pass_to_a_later_call_with_the_same_id(endpoint, guarded, paid):
    endpoint.reply(pay(5, "call_0")).reply(pay(5000, "call_0"))
    guarded().send("Pay")
    guarded().decide("call_0", True)

    assert (guarded().resume().stop_reason, paid) == ("approval", [5])
    with pytest.raises(ConfigError):
        guarded().decide("call_0", True)


@pytest.mark.parametrize("allowed", [False, True])
def test_new_prompt_denies_what_has_not_run(endpoint, guarded, paid, allowed):
    endpoint.reply(pay(5)).reply("Fine")
    guarded().send("Pay")
    if allowed:
        guarded().decide("pay1", True)

    guarded().send("Never mind")

    assert (paid, guarded().pending, "did not run" in last_results(endpoint)[0]) == ([], [], True)


def test_pause_holds_in_a_process_whose_tool_asks_for_no_approval(endpoint, guarded, paid):
    endpoint.reply(pay(5))
    guarded().send("Pay")

    assert (guarded(approval=False).resume().stop_reason, paid) == ("approval", [])


def test_calls_behind_a_sequential_one_wait_for_its_approval(endpoint, guarded, paid):
    def audit() -> str:
        return f"Seen {paid}"

    endpoint.reply(pay(5), tool_use("audit")).reply("Done")
    session = guarded(sequential=True, more=[audit])
    session.send("Pay")
    session.decide("pay1", True)

    guarded(sequential=True, more=[audit]).resume()

    assert last_results(endpoint) == ["Paid 5", "Seen [5]"]


def test_approved_call_that_a_kill_interrupted_never_runs_again(endpoint, store, guarded, paid):
    endpoint.reply(pay(5)).reply("Noted")
    guarded().send("Pay")
    guarded().decide("pay1", True)
    dies = f"""
import os
from turnkeep import Agent

def pay(amount: int) -> str:
    os._exit(9)

Agent(store={store!r}, tools=[pay], **{endpoint.config!r}).session("test").resume()
"""
    assert subprocess.run([sys.executable, "-c", dies]).returncode == 9

    assert [guarded().resume().text for _ in range(2)] == ["Noted", "Noted"]
    assert (paid, "outcome is unknown" in last_results(endpoint)[0]) == ([], True)


def test_repeated_idempotency_key_does_not_get_past_a_pause(endpoint, guarded, paid):
    endpoint.reply(pay(5))

    stops = [guarded().send("Pay", idempotency_key="k").stop_reason for _ in range(2)]

    assert (stops, paid, len(endpoint.requests)) == (["approval"] * 2, [], 1)


def test_deciding_many_calls_does_not_read_them_all_for_each(endpoint, guarded, paid, monkeypatch):
    endpoint.reply(*(pay(amount, f"pay{amount}") for amount in range(20))).reply("Done")
    session, readings = guarded(), []
    session.send("Pay them all")
    waiting, read = session.pending, calls.calls_of
    monkeypatch.setattr(calls, "calls_of", lambda *given: readings.append(1) or read(*given))

    for call in waiting:
        session.decide(call.call_id, True)

    assert len(readings) == 1
    assert session.resume().text == "Done"
    assert sorted(paid) == list(range(20))


def test_decider_sees_what_others_did_since_its_last_decision(endpoint, guarded, paid):
    endpoint.reply(pay(1, "a"), pay(2, "b")).reply(pay(3, "c")).reply("Done")
    first, second = guarded(), guarded()
    first.send("Pay")
    first.decide("a", True)

    second.decide("b", False)
    with pytest.raises(ConfigError, match="Waiting: none"):
        first.decide("b", True)
    second.resume()
    first.decide("c", True)

    assert first.resume().text == "Done"
    assert paid == [1, 3]
