"""A submitted turn reaches an answer, a pause or a stored failure, whatever happens to workers."""

import threading

import pytest
from support import Gate, die, flat, killed_in, playing, results_in, said, text_of, wait_until

from turnkeep import (
    ConfigError,
    OutputError,
    ProviderError,
    ProviderRequestCancelled,
    QueueFull,
    SessionBusy,
    Tool,
    ToolContext,
    TurnkeepError,
)
from turnkeep.testing import Script, tool_use


@pytest.fixture
def store(either_store):
    return either_store


@pytest.fixture
def agent(make_agent):
    """It only submits."""
    return make_agent(name="bot")


@pytest.fixture
def start(make_agent):
    def worker(tools=(), settings=(), **options):
        made = make_agent(name="bot", tools=tools, **dict(settings))
        threading.Thread(target=made.work, kwargs=options, daemon=True).start()
        return made

    return worker


def outcome(session, request_id):
    *_, done = session.follow(request_id)
    return done.reply


def test_a_turns_own_outside_tools_reach_any_worker_and_no_later_turn(make_agent, endpoint):
    endpoint.reply(tool_use("locate", id="c")).reply("Lima.").reply("Welcome.")
    session = make_agent(name="support").session("a")
    first = session.submit("Where?", outside_tools=[Tool(name="locate")])
    second = session.submit("Thanks.")
    assert session.unfinished == [first, second]
    threading.Thread(target=make_agent(name="support").work).start()

    list(session.follow(first))
    session.answer("c", "Lima")
    list(session.follow(second))

    assert [len(body.get("tools", ())) for body in endpoint.bodies[:2]] == [1, 1]
    assert flat(endpoint.bodies[2])[-1][1]["type"] == "tool_removal"
    assert session.unfinished == []
    with pytest.raises(ConfigError, match="no fn"):
        session.submit("Run it.", outside_tools=[Tool(lambda: 1, name="f")])


def test_turns_wait_for_a_worker_and_run_in_order(endpoint, agent, start):
    endpoint.reply("One").reply("Two")
    session = agent.session("s")
    first, second = session.submit("A", idempotency_key="a"), session.submit("B")
    assert (session.status, session.submit("A", idempotency_key="a")) == ("queued", first)
    with pytest.raises(SessionBusy) as busy:
        session.send("C")
    assert busy.value.request_id == first
    events = session.follow()

    start()

    assert (text_of(events), outcome(session, second).text) == ("One", "Two")
    assert (said(session), session.status) == (["A", "One", "B", "Two"], "idle")
    assert session.submit("A", idempotency_key="a") == first


@pytest.mark.parametrize("option", [{"context": 1}, {"api_key": "sk-secret-0123"}, {"output": int}])
def test_what_is_never_stored_is_refused(agent, option):
    with pytest.raises(ConfigError, match="prepare"):
        agent.session("s").submit("Hi", **option)


def test_prepare_gives_the_agent_and_the_context(endpoint, agent, make_agent, start):
    def whoami(context: ToolContext) -> str:
        return context.value

    tenants = make_agent(tools=[whoami])
    start(prepare=lambda info: (tenants, {"context": info["owner"], "output": int}))
    endpoint.reply(tool_use("whoami")).reply("7")
    session = agent.session("s", owner="ann")

    assert outcome(session, session.submit("Hi")).text == "7"
    assert results_in(endpoint.bodies[1])[0]["content"] == "ann"


def test_prepare_that_raises_is_a_stored_failure(agent, start):
    start(prepare=lambda info: {}["tenant"])
    session = agent.session("s")

    with pytest.raises(TurnkeepError, match="KeyError"):
        outcome(session, session.submit("Hi"))
    assert (session.status, session.all_messages()[0]["content"]) == ("failed", "Hi")


def test_last_decision_queues_the_turn_and_later_prompts_wait(endpoint, agent, start):
    endpoint.reply(tool_use("act"), tool_use("ask")).reply("One").reply("Two")
    session = agent.session("s")
    first, second = session.submit("A"), session.submit("B")
    start([Tool(lambda: "Ran", name="act", approval=True), Tool(name="ask")])
    assert (outcome(session, first).stop_reason, session.status) == ("approval", "waiting")

    act, ask = session.pending
    session.decide(act.call_id, True)
    assert session.status == "waiting"
    session.answer(ask.call_id, "Yes")

    assert (outcome(session, first).text, outcome(session, second).text) == ("One", "Two")


def test_prompt_submitted_during_a_pause_denies_it(endpoint, agent, start):
    endpoint.reply(tool_use("die")).reply("Two")
    start([Tool(die, approval=True)])
    session = agent.session("s")
    outcome(session, session.submit("A"))

    assert outcome(session, session.submit("B")).text == "Two"
    assert "Denied" in results_in(endpoint.bodies[1])[0]["content"]


def test_cancelled_prompts_are_kept_and_never_run(endpoint, agent, start):
    endpoint.reply("Three")
    session = agent.session("s")
    first, _ = session.submit("A"), session.submit("B")

    assert agent.cancel(first) and session.status == "queued"
    assert session.cancel() and session.status == "stopped"
    start()

    assert outcome(session, session.submit("C")).text == "Three"
    assert [m["content"] for m in session.all_messages() if m["role"] == "user"] == ["A", "B", "C"]
    with pytest.raises(ProviderRequestCancelled):
        outcome(session, first)


def test_dead_workers_turn_is_taken_over_but_a_plain_one_is_not(endpoint, agent, make_agent, start):
    playing(endpoint, Hi=[["Before", tool_use("die")], "After"])
    killed_in(lambda: make_agent(name="bot", tools=[die]).session("plain").send("Hi"))
    session = agent.session("s")
    session.submit("Hi")
    killed_in(lambda: make_agent(name="bot", tools=[die]).work())
    assert session.status == "interrupted"
    events = session.follow()

    start([die])

    assert text_of(events) == "BeforeAfter"
    assert "unknown" in results_in(endpoint.bodies[-1])[0]["content"]
    assert agent.session("plain").status == "interrupted"


def test_turn_that_kills_each_worker_fails_in_the_end(endpoint, agent, make_agent, start):
    endpoint.reply(tool_use("die"))
    tools, session = [Tool(die, idempotent=True)], agent.session("s")
    request_id = session.submit("Hi")
    for _ in range(3):
        killed_in(lambda: make_agent(name="bot", tools=tools).work())

    start(tools, {"max_attempts": 3})

    with pytest.raises(TurnkeepError, match="max_attempts"):
        outcome(session, request_id)
    assert session.status == "failed"


@pytest.mark.parametrize("failures", [1, 2])
def test_retryable_failure_is_tried_again_up_to_the_cap(endpoint, agent, start, failures):
    for _ in range(failures):
        endpoint.fail(529, "overloaded_error", "Busy", retry_after="0.05")
    endpoint.reply("Ok")
    start(settings={"max_retries": 0, "max_attempts": 2})
    session = agent.session("s")
    events = session.follow(session.submit("Hi"))

    if failures == 1:
        assert text_of(events) == "Ok"
    else:
        with pytest.raises(ProviderError, match="Busy"):
            list(events)
    assert len(endpoint.requests) == 2


def test_turn_that_met_a_limit_is_not_taken_again(endpoint, agent, start):
    playing(endpoint, Loop=[tool_use("none")], Other=["Ok"])
    start()
    session, other = agent.session("s"), agent.session("other")

    assert outcome(session, session.submit("Loop", max_rounds=1)).stop_reason == "tool_use"
    outcome(other, other.submit("Other"))
    assert (session.status, len(endpoint.requests)) == ("stopped", 2)


@pytest.mark.parametrize("drain", [True, False])
def test_closed_worker_hands_its_turn_over(endpoint, agent, start, drain):
    gate, session = Gate(), agent.session("s")
    endpoint.reply(tool_use("wait")).reply("Ok")
    first, events = start([gate.wait]), session.follow(session.submit("Hi"))
    assert gate.entered.wait(60)

    threading.Timer(0.3, gate.opened.set).start()
    first.close(drain=drain)
    assert (session.status, len(endpoint.requests)) == ("interrupted", 1)
    start([gate.wait])

    assert (text_of(events), gate.runs) == ("Ok", 1)
    assert (results_in(endpoint.bodies[1])[0]["content"] == "Through.") == drain


def test_one_owners_backlog_does_not_starve_another(endpoint, make_agent, start):
    playing(endpoint, Ann=["Ok"], Bob=["Ok"])
    agent = make_agent(name="bot", max_queued=10)
    for number in range(10):
        agent.session(f"a{number}", owner="ann").submit("Ann")
    with pytest.raises(QueueFull):
        agent.session("more", owner="ann").submit("Ann")
    agent.session("b", owner="bob").submit("Bob")

    start(concurrency=1)

    wait_until(lambda: len(endpoint.requests) == 11)
    assert any(b"Bob" in each.data for each in endpoint.requests[:3])


def test_per_owner_holds_across_workers(endpoint, agent, start):
    gate = Gate()
    playing(endpoint, Ann=[tool_use("wait"), "Ok"], Bob=["Ok"])
    for number in range(5):
        agent.session(f"a{number}", owner="ann").submit("Ann")
    for _ in range(2):
        start([gate.wait], per_owner=2)
    bob = agent.session("b", owner="bob")
    wait_until(lambda: gate.runs == 2)

    outcome(bob, bob.submit("Bob"))

    assert len(agent.sessions.list(status="queued")) == 3
    gate.opened.set()
    wait_until(lambda: len(agent.sessions.list(owner="ann", status="idle")) == 5)


def test_worker_passes_over_a_session_that_is_being_written(endpoint, make_agent, postgres):
    """Waiting for it would hold up the other turns, and deadlock with a writer that lets go."""
    import psycopg

    agent = make_agent(name="bot", store=postgres)
    endpoint.reply("Free").reply("Busy")
    busy, free = agent.session("busy"), agent.session("free")
    first, second = busy.submit("A"), free.submit("B")

    with psycopg.connect(postgres) as writer:
        writer.execute(
            "INSERT INTO turnkeep_claims SELECT key, 'token', 'holder', 0, NULL, 0, 0"
            " FROM turnkeep_sessions WHERE id = 'busy' FOR UPDATE"
        )
        threading.Thread(target=agent.work, daemon=True).start()
        assert outcome(free, second).text == "Free"
        writer.rollback()

    assert outcome(busy, first).text == "Busy"


def test_turn_cancelled_in_the_queue_is_not_given_anothers_answer(agent, start, endpoint):
    gate, session = Gate(), agent.session("s")
    playing(endpoint, One=[tool_use("wait"), "First."])
    start([gate.wait])
    first = session.submit("One")
    gate.entered.wait()
    agent.cancel(second := session.submit("Two"))
    gate.opened.set()

    assert outcome(session, first).text == "First."
    with pytest.raises(ProviderRequestCancelled):
        outcome(session, second)


def test_submitted_turn_is_not_stuck_when_a_resume_by_hand_dies(agent, start, endpoint, store):
    playing(endpoint, One=[tool_use("outside", id="c"), tool_use("fatal"), "Done."])
    tools, session = [Tool(name="outside"), Tool(die, name="fatal")], agent.session("s")
    worker = start(tools)
    outcome(session, turn := session.submit("One"))
    worker.close()
    killed_in(lambda: agent.derive(tools=tools).session("s").resume({"c": "Here."}))
    start(tools)

    assert outcome(session, turn).text == "Done."


def test_request_id_of_an_older_turn_is_refused(agent, endpoint):
    endpoint.reply("One.").reply("Two.")
    session = agent.session("s")
    session.send("One", request_id="a")
    session.send("Two")

    with pytest.raises(ConfigError, match="in use"):
        session.submit("Three", request_id="a")


def test_late_follower_is_not_told_that_an_invalid_output_succeeded(make_agent, start, endpoint):
    endpoint.responder = lambda request: Script(["No."])
    session = make_agent(name="bot", output=list[int]).session("s")
    start(settings={"output": list[int]})
    turn = session.submit("One")
    wait_until(lambda: session.status == "stopped")

    with pytest.raises(OutputError):
        outcome(session, turn)


def test_prepare_may_blink_and_its_instructions_go_once(agent, start, endpoint):
    tries = []

    def prepare(turn):
        tries.append(turn)
        if len(tries) == 1:
            raise ConnectionError
        return None, {"instructions": "It is Monday."}

    playing(endpoint, One=[tool_use("outside", id="c"), "Done."])
    session = agent.session("s")
    start([Tool(name="outside")], prepare=prepare)
    outcome(session, turn := session.submit("One"))
    session.answer("c", "Here.")

    assert outcome(session, turn).text == "Done."
    assert str(endpoint.requests[-1].body).count("Monday") == 1
