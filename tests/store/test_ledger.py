"""Limits belong to the turn, and totals only grow."""

import itertools

import pytest
from support import within_rounds

from turnkeep import ProviderError, ProviderRequestCancelled, Tool
from turnkeep.testing import Raw, Script, stream_events, tool_use

PRICES = {"*": {"input": 100, "output": 0}}
DIME = {"input_tokens": 1000, "output_tokens": 10}


def step(number: int) -> int:
    return number


@pytest.fixture
def working(endpoint):
    """A model that never stops calling, at ten cents a round."""
    numbers = itertools.count()
    endpoint.responder = lambda _: Script([tool_use("step", {"number": next(numbers)})], usage=DIME)


def approve_all(open_session):
    while pending := (session := open_session()).pending:
        session.decide(pending[0].call_id, True)
        session.resume()


@pytest.mark.parametrize("limit", [{"max_cost": 0.3}, {"max_rounds": 3}], ids=str)
def test_limit_holds_across_pauses_and_only_a_stop_renews_it(
    endpoint, working, make_session, limit
):
    def open_session():
        return make_session(tools=[Tool(step, approval=True)], prices=PRICES, **limit)

    open_session().send("Go")
    approve_all(open_session)
    assert len(endpoint.requests) == 3

    open_session().resume()
    approve_all(open_session)
    assert len(endpoint.requests) == 6


def test_stop_at_one_limit_renews_no_other(endpoint, working, make_session):
    session = make_session(tools=[step], prices=PRICES, max_rounds=2, max_cost=0.3)
    session.send("Go")

    assert session.resume().usage.cost == pytest.approx(0.3)


def test_repeat_of_a_key_renews_no_limit(endpoint, working, make_session):
    for _ in range(2):
        make_session(tools=[step], max_rounds=2).send("Go", idempotency_key="once")

    assert len(endpoint.requests) == 2


def test_failing_turn_cannot_be_resumed_past_its_cost(endpoint, make_session):
    endpoint.responder = lambda _: Script(["Half"], usage=DIME, fault="cut")
    session = make_session(prices=PRICES, max_cost=0.2)
    for attempt in (lambda: session.send("Go"), session.resume):
        with pytest.raises(ProviderError):
            attempt()

    assert session.resume().usage.cost == pytest.approx(0.2)
    assert len(endpoint.requests) == 2


def test_replies_without_usage_count_against_the_limit(endpoint, make_session):
    numbers = itertools.count()

    def respond(_):
        call = tool_use("step", {"number": next(numbers)}) | {"id": f"c{next(numbers)}"}
        events = stream_events({"content": [call], "stop_reason": "tool_use", "usage": {}})
        return Raw.events(events)

    endpoint.responder = respond
    make_session(tools=[step], prices=PRICES, max_cost=0.2).send("word " * 1000)

    assert len(endpoint.requests) == 2


def test_cancelled_reply_is_counted_with_its_output_estimated(endpoint, make_agent):
    usage = {"input_tokens": 100_000, "output_tokens": 1}
    endpoint.reply("word " * 700, usage=usage, fault="stall", at="message_delta", delta_size=4000)
    agent = make_agent(prices=PRICES)
    session = agent.session("s", owner="ann")

    with pytest.raises(ProviderRequestCancelled), session.stream("Go") as stream:
        for _ in within_rounds(stream):
            stream.cancel()

    [spent] = agent.usage("owner")
    assert (spent.key, spent.usage) == ("ann", session.usage)
    assert (spent.usage.input_tokens, spent.usage.output_tokens) == (100_000, 1000)
    assert (spent.usage.cost, spent.usage.estimated) == (10, True)


def test_try_that_is_retried_is_counted(endpoint, make_session):
    endpoint.reply("Lost", usage=DIME, fault="error", at="content_block_start")
    endpoint.reply("Ok", usage=DIME)

    assert make_session().send("Go").usage.input_tokens == 2000


def test_refusal_costs_nothing(endpoint, agent):
    endpoint.fail(401, "authentication_error", "No")
    with pytest.raises(ProviderError):
        agent.session("s").send("Go")

    assert agent.usage() == []


def test_request_lost_to_a_kill_is_estimated_once(endpoint, make_agent, talk, query):
    talk("s", "word " * 700)
    query("UPDATE turnkeep_sessions SET status = 'running'")  # As a dead writer leaves it.
    endpoint.reply("Ok", usage=DIME)
    agent = make_agent(prices=PRICES)

    usage = agent.session("s").resume().usage

    assert usage.estimated and 1900 < usage.input_tokens < 2100
    assert agent.session("s").resume().usage == usage
    assert agent.usage()[0].replies == 2


def test_rewind_and_delete_lower_nothing(endpoint, make_agent):
    endpoint.responder = lambda _: Script(["Ok"], usage=DIME)
    agent = make_agent(prices=PRICES)
    session = agent.session("s", owner="ann")
    session.send("One")
    session.send("Two")

    session.rewind()
    assert make_agent().session("s", owner="ann").usage.cost == pytest.approx(0.2)
    assert session.send("Three").usage.cost == pytest.approx(0.1)
    assert session.usage.cost == pytest.approx(0.3)
    agent.sessions.delete("s")
    assert agent.usage("owner", owner="ann")[0].usage.cost == pytest.approx(0.3)
    assert agent.usage("owner", owner=None) == []


def test_summary_that_fails_is_still_paid_for(endpoint, make_agent, talk):
    talk("s", "One", "Ok", "Two", "Ok")
    endpoint.responder = lambda _: Script(["Half"], stop_reason="max_tokens", usage=DIME)
    session = make_agent().session("s")

    with pytest.raises(ProviderError, match="no whole summary"):
        session.compact()

    assert session.usage.input_tokens == 1000 * len(endpoint.requests)


def test_zeros_in_message_delta_erase_no_count(endpoint, session):
    usage = {"input_tokens": 9000, "output_tokens": 7}
    events = list(stream_events({"content": [], "stop_reason": "end_turn", "usage": usage}))
    events[-2]["usage"] = {"input_tokens": 0, "cache_read_input_tokens": 0, "output_tokens": 7}
    endpoint.play(Raw.events(events))

    assert session.send("Go").usage.input_tokens == 9000
