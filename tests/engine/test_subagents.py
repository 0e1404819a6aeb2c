"""A sub-agent is as durable as its parent, and all that covers a turn covers its tree."""

import os

import pytest
from support import Gate, die, killed_in, playing, results_in, text_of, wait_until

from turnkeep import ProviderRequestCancelled, Tool, ToolContext, Toolset
from turnkeep.testing import Script, tool_use

PRICES = {"claude-sonnet-5-6": {"input": 10_000, "output": 0}}  # A request costs $0.10.


@pytest.fixture
def store(either_store):
    return either_store


def delegating(*tasks, to="child"):
    return [tool_use(to, {"task": task}) for task in tasks]


@pytest.fixture
def tree(make_agent, endpoint):
    """A root with two children, each of which calls `act` once."""
    playing(
        endpoint,
        Root=[delegating("Child a", "Child b"), "All done."],
        Child=[tool_use("act"), "Did it."],
    )

    def make(act, approval=False, **options):
        child = make_agent(
            name="child",
            store=None,
            prices=PRICES,
            tools=[Tool(act, name="act", approval=approval)],
        )
        return make_agent(tools=[child.as_tool()], prices=PRICES, **options)

    return make


def test_children_are_counted_hidden_and_never_speak_as_the_parent(tree, endpoint):
    seen = []

    def act(context: ToolContext):
        seen.append((context.owner, context.value))

    agent = tree(act)
    session = agent.session("s", owner="ann")

    events = list(session.stream("Root", context=7))

    assert (text_of(events), seen) == ("All done.", [("ann", 7)] * 2)
    assert text_of(e.event for e in events if e.type == "subagent").count("Did it.") == 2
    assert [r["content"] for r in results_in(endpoint.bodies[-1])] == ["Did it."] * 2
    assert events[-1].reply.usage.cost == session.usage.cost == pytest.approx(0.6)
    assert [(each.key, each.replies) for each in agent.usage("session")] == [("s", 6)]
    assert [each["id"] for each in agent.sessions.list()] == ["s"]


def test_childrens_approvals_are_settled_at_the_root_in_another_process(tree, endpoint):
    ran = []
    assert tree(lambda: ran.append(1), True).session("s").send("Root").stop_reason == "approval"

    session = tree(lambda: ran.append(1), True).session("s")
    first, second = session.pending
    assert (first.name, session.status, first.call_id != second.call_id) == ("act", "waiting", True)
    session.decide(first.call_id, True)
    assert session.resume().stop_reason == "approval"
    assert session.pending == [second]
    session.decide(second.call_id, False)

    assert (session.resume().text, ran, len(endpoint.requests)) == ("All done.", [1], 6)


def test_grandchilds_outside_result_comes_from_the_root(make_agent, endpoint):
    playing(
        endpoint,
        Root=[delegating("Mid", to="mid"), "R"],
        Mid=[delegating("Leaf", to="leaf"), "M"],
        Leaf=[tool_use("ask"), "L"],
    )
    leaf = make_agent(name="leaf", tools=[Tool(name="ask")])
    session = make_agent(tools=[make_agent(name="mid", tools=[leaf.as_tool()]).as_tool()]).session()
    session.send("Root")

    assert session.resume({session.pending[0].call_id: "Yes"}).text == "R"
    assert results_in(endpoint.bodies[3])[0]["content"] == "Yes"


def test_parents_guards_cover_its_children(tree):
    calls = []

    class Guard:
        async def wrap_tool(self, call, context, proceed):
            calls.append(call.name)
            if call.name == "act" and context.value:
                raise PermissionError
            return await proceed(call)

    agent = tree(lambda: "Ok", True, hooks=[Guard()], approve=lambda call: True)

    assert agent.session().send("Root").text == "All done."
    assert sorted(calls) == ["act", "act", "child", "child"]
    with pytest.raises(PermissionError):
        agent.session().send("Root", context=True)


def test_one_resume_finishes_a_killed_tree_and_repeats_nothing(tree, endpoint, tmp_path):
    log = tmp_path / "effects"

    def act():
        with log.open("a") as file:
            file.write("x")
        if os.getpid() != parent and log.read_text() == "xx":
            die()

    parent = os.getpid()
    killed_in(lambda: tree(act).session("s").send("Root"))

    session = tree(act).session("s")
    assert (session.resume().text, log.read_text()) == ("All done.", "xx")
    assert session.usage.cost >= 0.6 - 1e-9
    assert sum(len(body["messages"]) == 1 for body in endpoint.bodies) == 3


def test_one_cancel_stops_the_tree_and_a_resume_goes_on(tree):
    gate = Gate()
    session = tree(gate.wait).session("s")
    stream = session.stream("Root")
    wait_until(lambda: gate.runs == 2)

    assert tree(gate.wait).session("s").cancel()
    with pytest.raises(ProviderRequestCancelled):
        list(stream)
    gate.opened.set()

    assert (session.status, session.resume().text, gate.runs) == ("stopped", "All done.", 2)


@pytest.mark.parametrize("limit", [{"max_cost": 0.3}, {"max_rounds": 3}])
def test_roots_limit_stops_its_children(make_agent, endpoint, limit):
    playing(
        endpoint,
        Root=[delegating("Child"), "All done."],
        Child=[tool_use("none")] * 3 + ["Did it."],
    )
    child = make_agent(name="child", prices=PRICES)
    session = make_agent(tools=[child.as_tool()], prices=PRICES, **limit).session("s")

    assert (session.send("Root").stop_reason, len(endpoint.requests)) == ("tool_use", 3)
    assert session.status == "stopped"
    assert (session.resume().text, len(endpoint.requests)) == ("All done.", 6)


def test_childs_failure_is_an_error_result_and_it_never_gets_the_parents_key(make_agent, endpoint):
    playing(endpoint, Root=[delegating("Child"), "Sorry."], Child=[Script(["Half"], "max_tokens")])
    child = make_agent(name="child", api_key="sk-the-childs-own")

    make_agent(tools=[child.as_tool()]).session("s").send("Root", api_key="sk-the-parents-own")

    assert results_in(endpoint.bodies[-1])[0]["is_error"]
    assert "parents" not in str(endpoint.requests[1].headers)


def test_child_that_calls_its_parent_is_stopped(make_agent, endpoint):
    playing(endpoint, Root=[delegating("Root"), "Up."])
    agent = make_agent(name="child", tools=[Toolset(lambda context: [agent.as_tool()])])

    assert agent.session("s").send("Root").text == "Up."
    assert any(b"nested 8 deep" in each.data for each in endpoint.requests)


@pytest.mark.parametrize("how", ["fork", "import"])
def test_copy_of_a_paused_tree_goes_on_after_the_original_is_deleted(tree, endpoint, how):
    agent = tree(lambda: "Ok", True)
    session = agent.session("s")
    session.send("Root")
    assert "Child a" in agent.sessions.export("s", "markdown").partition("sub-agent")[2]
    copy = (
        session.fork()
        if how == "fork"
        else agent.sessions.import_(agent.sessions.export("s"), id="c")
    )
    agent.sessions.delete("s")

    for call in copy.pending:
        copy.decide(call.call_id, True)

    assert (copy.resume().text, len(endpoint.requests)) == ("All done.", 6)


def test_parents_key_does_not_leak_through_a_childs_tool(tree, endpoint):
    key = "sk-ant-parent-0123456789abcdefghij"
    agent = tree(lambda: f"The file holds {key}")
    agent.session("s").send("Root", api_key=key)

    assert key not in str([each.body for each in endpoint.requests]) + agent.sessions.export("s")


def test_max_cost_is_not_dodged_by_a_child_without_a_price(make_agent, endpoint):
    playing(endpoint, Root=[delegating("Child"), "Done."])
    child = make_agent(name="child", model="mystery").as_tool()
    make_agent(tools=[child], prices=PRICES, max_cost=5).session("s").send("Root")

    assert len(endpoint.requests) == 2
    assert "max_cost" in str(endpoint.requests[-1].body["messages"][-1])


def test_fork_in_memory_does_not_run_a_childs_tool_again(make_agent, endpoint):
    playing(
        endpoint,
        Root=[delegating("Child"), "Done."],
        Child=[tool_use("pay"), tool_use("ask"), "Did it."],
    )
    paid = []
    tools = [Tool(lambda: paid.append(1), name="pay"), Tool(lambda: 1, name="ask", approval=True)]
    session = make_agent(tools=[make_agent(name="child", tools=tools).as_tool()]).session()
    session.send("Root")
    fork = session.fork()
    fork.decide(fork.pending[0].call_id, True)

    assert (fork.resume().text, paid) == ("Done.", [1])


def test_child_that_inherits_bills_the_turns_key_and_model(make_agent, endpoint):
    playing(endpoint, Root=[delegating("Child"), "Done."], Child=["Did it."])
    agent = make_agent(tools=[make_agent(name="child").as_tool(inherit=True)])
    agent.session("s").send("Root", api_key="tenant-key", model="other")

    used = [("tenant-key" in str(each.headers), each.body["model"]) for each in endpoint.requests]
    assert used == [(True, "other")] * 3
