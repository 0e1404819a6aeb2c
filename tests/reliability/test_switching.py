"""Promises 1 and 2 across each switch of model or endpoint, and each change of setup."""

from collections import Counter
from itertools import permutations

import pytest
from reliability.machine import Machine
from reliability.world import TARGETS, Grudge, Move, World
from support import assert_append_only, flat, get_weather, results_in, types_in

from turnkeep.testing import Raw, Script, thinking, tool_use


@pytest.fixture(scope="module")
def world():
    with World() as running:
        yield running


@pytest.mark.parametrize("when", ["between turns", "with a call pending"])
@pytest.mark.parametrize(
    "pair", [*permutations(TARGETS, 2)], ids=lambda p: f"{p[0][1]} to {p[1][1]}"
)
def test_switch_there_and_back_is_accepted_and_loses_nothing(world, store, pair, when):
    machine, (home, away) = Machine(world, store, None, tally := Counter()), pair
    rounds = [Move(calls=("plain", "failing")), Move(calls=("plain", "guarded"))]

    machine.first_prompt(home, rounds)
    for target in (away, home):
        if when == "between turns":
            machine.decide_and_resume([], "send", answers=True)
        machine.restart()
        machine.switch(target)
        if when == "between turns":
            machine.prompt(rounds, "send")
        else:
            machine.decide_and_resume(rounds, "send", answers=True)
    machine.teardown()

    assert tally["tool runs"] == 11
    assert tally["prefixes compared"] >= 4 and tally["signed blocks found"]


def new_system_prompt(machine):
    machine.change_system("Be brief.")


def removed_image(machine):
    machine.prompt_with_an_image([Move()], "send")
    machine.remove_an_image()


def recovery(machine):
    machine.toggle_web_search()
    machine.prompt([Move("search")], "send")
    machine.prompt([Move()], "send")
    machine.prompt([Move(fault="400")], "send")


def abandoned_search(machine):
    machine.toggle_web_search()
    machine.prompt([Move("pause"), Move(fault="cut")], "send")
    machine.toggle_web_search()


@pytest.mark.parametrize("change", [new_system_prompt, removed_image, recovery, abandoned_search])
def test_thinking_of_a_model_that_checks_no_prefix_is_not_refused_by_one_that_does(
    world, store, change
):
    machine, (checking, _, unchecking, *_) = Machine(world, store, None, Counter()), TARGETS
    machine.first_prompt(checking, [Move()])

    change(machine)
    for target in (unchecking, checking):
        machine.switch_and_prompt(target, [Move()], "send")
    machine.teardown()

    assert (len(world.sent), world.refusals) == (1, [])


@pytest.mark.parametrize(
    ("policy", "sent"), [("omit", []), ("text", ["text"]), ("empty_signature", ["thinking"])]
)
def test_claudes_signature_never_goes_to_another_endpoint(endpoint, session, policy, sent):
    endpoint.reply(thinking("Hm"), "One").reply("Two").reply("Three")
    session.send("Hi")
    signature = session.native_messages[1]["content"][0]["signature"].encode()

    endpoint.checks = False
    session.send("And?", profile="generic", unsigned_thinking=policy)
    endpoint.checks = True
    session.send("And?")

    assert types_in(endpoint.bodies[1]) == ["text", *sent, "text", "text"]
    assert [signature in request.data for request in endpoint.requests] == [False, False, True]


def test_ids_that_differ_only_in_illegal_characters_stay_apart_and_stable(endpoint, make_session):
    ids = ["fn.read:3", "fn_read_3", "fn:read.3", "é", "x." * 200, "x." * 201]
    endpoint.checks = False
    endpoint.reply(*[tool_use("get_weather", {"city": each}, id=each) for each in ids])
    endpoint.responder = lambda _: Script(["Fine"])
    make_session(tools=[get_weather], profile="generic").send("Go")

    endpoint.checks = True
    for _ in range(2):
        make_session(tools=[get_weather]).send("Again")

    calls = [block for _, block in flat(endpoint.bodies[-1]) if block["type"] == "tool_use"]
    results = {each["tool_use_id"]: each["content"] for each in results_in(endpoint.bodies[-1])}
    assert [results[call["id"]] for call in calls] == [f"18 °C in {each}" for each in ids]
    assert_append_only(endpoint.bodies[-2:])


@pytest.mark.parametrize("ending", ["cancelled", "failed", "refused", "paused"])
def test_change_of_setup_in_a_turn_that_ends_badly_is_still_only_appended(
    endpoint, make_session, ending
):
    endpoint.reply(thinking("Hm"), "One")
    make_session(system="Be brief.").send("Hi")
    scripts = {
        "cancelled": Script(["Late"], header_delay=600),
        "failed": Raw.error(403, "permission_error", "No"),
        "refused": Script(["Half"], "refusal"),
        "paused": Script([thinking("Hm"), tool_use("get_weather", {"city": "A"})], "max_tokens"),
    }
    endpoint.play(scripts[ending]).reply("Fine")
    with make_session(system="Be long.", tools=[get_weather]).stream("Two") as stream:
        endpoint.wait_for_request(2)
        if ending in ("refused", "paused"):
            list(stream)

    make_session(system="Be kind.").send("Three")

    assert_append_only(endpoint.bodies[::2])
    assert "thinking" in types_in(endpoint.bodies[-1])
    assert "Be kind." in str(endpoint.bodies[-1]["messages"][-1])


def test_model_without_system_messages_is_told_of_a_change_once(endpoint, make_session):
    endpoint.responder = lambda _: Script([thinking("Hm"), "Fine"])
    make_session(system="Be brief.", model="claude-sonnet-4-6").send("Hi")

    turns = [
        list(make_session(system="Be long.", model="claude-sonnet-4-6").stream("Again"))
        for _ in range(2)
    ]

    assert [[e.kind for e in events if e.type == "notice"] for events in turns] == [["setup"], []]
    assert_append_only(endpoint.bodies[1:])


def test_refused_thinking_costs_no_prompt_that_the_refusal_names_by_mistake(world, store):
    machine = Machine(world, store, None, Counter())
    machine.first_prompt(TARGETS[-1], [Move()])

    machine.prompt_an_endpoint_that_refuses_the_history(Grudge("thinking", "No", shift=-1))
    machine.teardown()

    assert b"[Left out" not in world.servers["strict"].requests[-1].data
