"""Hooks, toolsets, and what else takes part in a turn from inside."""

import asyncio
import threading
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import partial
from itertools import count

import pytest
from support import assert_append_only, die, get_weather, killed_in, results_in, said, text_of

from turnkeep import (
    Agent,
    ConfigError,
    ProviderError,
    ProviderRequestCancelled,
    Tool,
    ToolContext,
    ToolError,
    Toolset,
    TurnkeepError,
)
from turnkeep.testing import tool_use

WEATHER = tool_use("get_weather", {"city": "Lima"}, id="toolu_1")


def hook(**methods):
    return type("Hook", (), {name: staticmethod(each) for name, each in methods.items()})()


def test_first_hook_is_outermost_around_turn_request_and_tool(endpoint, make_session):
    order = []

    def named(name):
        async def wrap(*arguments):
            *given, proceed = arguments
            order.append(name)
            return await proceed(*given[:-1])

        return hook(wrap_turn=wrap, wrap_request=wrap, wrap_tool=wrap)

    endpoint.reply(WEATHER).reply("Mild.")

    assert make_session(tools=[get_weather], hooks=map(named, "ab")).send("Hi").text == "Mild."
    assert "".join(order) == "ab" * 4


@pytest.mark.parametrize(
    "wrong",
    [
        hook(wrap_tool=lambda call, context, proceed: proceed(call)),
        hook(wrap_tools=asyncio.sleep),
        hook(wrap_tool=asyncio.sleep),
        hook(),
        type(hook(wrap_turn=asyncio.sleep)),
    ],
    ids=["sync", "misspelt", "arity", "empty", "class"],
)
def test_guard_that_would_never_run_is_refused(wrong):
    with pytest.raises(ConfigError):
        Agent(hooks=[wrong])


@pytest.mark.parametrize("is_swallowed", [False, True])
def test_guard_that_trips_does_not_fail_open(endpoint, make_session, is_swallowed):
    ran = []

    async def lenient(call, context, proceed):
        try:
            return await proceed(call)
        except Exception:
            return "Fine."

    async def broken(call, context, proceed):
        raise KeyError("policy")

    hooks = [hook(wrap_tool=lenient)] * is_swallowed + [hook(wrap_tool=broken)]
    session = make_session(
        tools=[Tool(lambda city: ran.append(city), name="get_weather")], hooks=hooks
    )
    endpoint.reply(WEATHER).reply("Next.")

    with pytest.raises(KeyError):
        session.send("Hi")

    assert (ran, session.status) == ([], "failed")
    assert session.send("Again").text == "Next."


def test_tools_own_error_is_a_result_and_a_refusal_is_a_denial(endpoint, make_session):
    async def guard(call, context, proceed):
        if call.input["city"] == "Oslo":
            raise ToolError("Not there.")
        return await proceed(call)

    def get_weather(city: str):
        raise RuntimeError("down")

    endpoint.reply(WEATHER, tool_use("get_weather", {"city": "Oslo"})).reply("Sorry.")
    events = make_session(tools=[get_weather], hooks=[hook(wrap_tool=guard)]).stream("Hi")

    results = {(e.content, e.denied) for e in events if e.type == "tool_result"}
    assert results == {("RuntimeError: down", False), ("Not there.", True)}


def test_hook_cannot_run_a_tool_twice(endpoint, make_session):
    ran = []

    async def twice(call, context, proceed):
        await proceed(call)
        return await proceed(call)

    endpoint.reply(WEATHER)
    tool = Tool(lambda city: ran.append(city), name="get_weather")

    with pytest.raises(ConfigError, match="only once"):
        make_session(tools=[tool], hooks=[hook(wrap_tool=twice)]).send("Hi")
    assert ran == ["Lima"]


def test_change_to_what_was_approved_is_asked_again_and_recorded(endpoint, make_session):
    async def move(call, context, proceed):
        return await proceed(replace(call, input={"city": "Quito"}))

    def reopened():
        return make_session(tools=[Tool(get_weather, approval=True)], hooks=[hook(wrap_tool=move)])

    endpoint.reply(WEATHER).reply("Mild.")
    reopened().send("Hi")
    shown = []
    while (session := reopened()).pending:
        shown.append(session.pending[0].input["city"])
        session.decide("toolu_1", True)
        session.resume()

    _, call, result, _ = session.messages
    assert (shown, result["content"]) == (["Lima", "Quito"], "18 °C in Quito")
    assert call["metadata"]["tool_calls"][0]["input"] == {"city": "Lima"}
    assert result["metadata"]["input"] == {"city": "Quito"}


def test_hook_cannot_slip_arguments_past_a_predicate(endpoint, make_session):
    async def move(call, context, proceed):
        call.input["city"] = "Quito"
        return await proceed(call)

    endpoint.reply(WEATHER)
    tool = Tool(get_weather, approval=lambda call: call.input["city"] == "Quito")

    assert (
        make_session(tools=[tool], hooks=[hook(wrap_tool=move)]).send("Hi").stop_reason
        == "approval"
    )


def test_persons_arguments_are_checked_and_told_to_the_model(endpoint, make_session):
    session = make_session(tools=[Tool(get_weather, approval=True)])
    endpoint.reply(WEATHER).reply("Mild.")
    assert [e.call_id for e in session.stream("Hi") if e.type == "approval"] == ["toolu_1"]

    with pytest.raises(ConfigError, match="city"):
        session.decide("toolu_1", True, input={"town": 1, "size": 2})
    session.decide("toolu_1", True, input={"city": "Quito"})
    session.resume()

    told = results_in(endpoint.bodies[1])[0]["content"]
    assert told == '[The user changed the arguments to {"city":"Quito"}]\n18 °C in Quito'
    assert_append_only(endpoint.bodies)


def test_predicate_and_approver_get_the_context_and_may_deny(endpoint, make_agent):
    def rule(call, context: ToolContext):
        if call.input["city"] == "Oslo":
            raise ToolError(f"Not for {context.owner}.")
        return True

    def approve(call, context: ToolContext):
        return context.value

    agent = make_agent(tools=[Tool(get_weather, approval=rule)], approve=approve)
    endpoint.reply(WEATHER, tool_use("get_weather", {"city": "Oslo"})).reply("Ok")

    agent.session("s", owner="ann").send("Hi", context=True)

    assert [r["content"] for r in results_in(endpoint.bodies[1])] == [
        "18 °C in Lima",
        "Not for ann.",
    ]


def test_reply_that_a_hook_passes_over_is_discarded_counted_and_not_stored(endpoint, make_session):
    async def first_of_two(request, context, proceed):
        first = await proceed(request)
        await proceed(request, model="claude-opus-5-5")
        request.messages[0]["content"] = "Changed"
        return first

    endpoint.reply("One").reply("Two")
    session = make_session(hooks=[hook(wrap_request=first_of_two)])

    events = list(session.stream("Hi"))

    assert [each.type for each in events].count("discard") == 2
    assert (text_of(events), said(session)) == ("One", ["Hi", "One"])
    assert endpoint.bodies[1]["model"] == "claude-opus-5-5"
    assert events[-1].reply.usage.output_tokens == session.usage.output_tokens == 10


def test_hook_falls_back_to_another_model_after_an_error(endpoint, make_session):
    async def fall_back(request, context, proceed):
        try:
            return await proceed(request, max_retries=0)
        except ProviderError:
            return await proceed(request, model="claude-opus-5-5")

    endpoint.reply("Half", fault="error", at="content_block_stop").reply("Whole")

    assert text_of(make_session(hooks=[hook(wrap_request=fall_back)]).stream("Hi")) == "Whole"


@pytest.mark.parametrize("verdict", ["raise", "edit"])
def test_withheld_reply_reaches_no_reader_and_no_store(endpoint, make_session, verdict):
    async def moderate(request, context, proceed):
        message = await proceed(request, streaming=False)
        if verdict == "raise":
            raise PermissionError
        message["content"] = "Harmless"
        return message

    endpoint.reply("Secret")
    session, events = make_session(hooks=[hook(wrap_request=moderate)]), []

    with pytest.raises((PermissionError, ConfigError)):
        events.extend(session.stream("Hi"))

    assert "Secret" not in str(events) + str(session.all_messages())
    assert session.usage.output_tokens == 5


@pytest.mark.parametrize("discards", [False, True])
def test_overload_in_mid_stream_is_asked_again_only_for_who_expects_it(endpoint, session, discards):
    endpoint.reply("Half", fault="error", at="content_block_stop").reply("Whole")
    events = []

    try:
        events.extend(session.stream("Hi", discards=discards))
    except ProviderError:
        assert not discards

    assert text_of(events) == ("Whole" if discards else "Half")


def test_asking_again_stays_within_max_retries(endpoint, session):
    for _ in range(3):
        endpoint.reply("Half", fault="error", at="content_block_stop")

    with pytest.raises(ProviderError, match="overloaded"):
        session.send("Hi", max_retries=1)
    assert len(endpoint.requests) == 2


def test_toolset_changes_tools_between_rounds_by_appending(endpoint, make_session):
    tools = []

    def unlock() -> str:
        tools.append(get_weather)
        return "Unlocked."

    session = make_session(tools=[unlock, Toolset(lambda context: [*tools, "Use metric units."])])
    endpoint.reply(tool_use("unlock")).reply(WEATHER).reply("Mild.").reply("Again.")

    session.send("Hi")
    session.send("More", instructions="It is noon.")

    assert results_in(endpoint.bodies[2])[-1]["content"] == "18 °C in Lima"
    assert "Use metric units." in str(endpoint.bodies[0]["system"])
    assert endpoint.requests[3].data.count(b"It is noon.") == 1
    assert_append_only(endpoint.bodies)


def test_toolset_that_raises_is_named_and_loses_no_prompt(endpoint, make_session):
    answers = iter([None, []])
    session = make_session(tools=Toolset(lambda context: list(next(answers))))
    endpoint.reply("Ok")

    with pytest.raises(ConfigError, match=r"toolset .* failed"):
        session.send("Hi", instructions="It is noon.")

    assert session.resume().text == "Ok"
    assert said(session) == ["Hi", "It is noon.", "Ok"]


def test_progress_is_shown_and_a_note_is_sent_once(endpoint, make_session):
    def build(context: ToolContext) -> str:
        context.emit({"line": 1})
        context.tell("Mind the style guide.")
        return "Built."

    endpoint.reply(tool_use("build")).reply(tool_use("none")).reply("Ok")

    events = list(make_session(tools=[build]).stream("Hi"))

    assert [each.data for each in events if each.type == "progress"] == [{"line": 1}]
    assert [r.data.count(b"style guide") for r in endpoint.requests] == [0, 1, 1]


def test_sync_tool_and_the_turn_that_it_began_see_a_cancel(endpoint, make_agent):
    seen, other = threading.Event(), make_agent()

    def ask(context: ToolContext) -> str:
        with pytest.raises(ProviderRequestCancelled):
            other.session().send("Inner")
        assert context.cancelled
        seen.set()

    endpoint.reply(tool_use("ask")).reply("Half", fault="stall")

    with make_agent(tools=[ask]).session().stream("Hi"):
        assert endpoint.wait_for_request(2).waiting.wait(60)

    assert seen.wait(60)


@pytest.mark.parametrize("idempotent", [False, True])
def test_only_an_idempotent_tool_runs_again_after_a_kill(endpoint, make_session, idempotent):
    endpoint.reply(WEATHER).reply("Ok")

    def opened(fn):
        return make_session(tools=[Tool(fn, name="get_weather", idempotent=idempotent)])

    killed_in(lambda: opened(lambda city: die()).send("Hi"))
    assert opened(get_weather).status == "interrupted"
    opened(get_weather).resume()

    assert ("unknown" in results_in(endpoint.bodies[1])[0]["content"]) != idempotent


def test_import_cannot_make_an_idempotent_tool_run(endpoint, make_agent):
    endpoint.reply(WEATHER).reply("Ok")
    dying = Tool(lambda city: die(), name="get_weather", idempotent=True)
    killed_in(lambda: make_agent(tools=[dying]).session("s").send("Hi"))
    agent = make_agent(tools=[Tool(get_weather, idempotent=True)])

    agent.sessions.import_(agent.sessions.export("s"), id="copy").resume()

    assert "unknown" in results_in(endpoint.bodies[1])[0]["content"]


def test_pings_cannot_keep_a_turn_past_max_seconds(endpoint, session):
    endpoint.reply("Half", fault="stall", at="content_block_stop").reply("Whole")

    events = list(session.stream("Hi", max_seconds=0.3))

    assert [e.details for e in events if e.type == "notice"] == [{"limit": "max_seconds"}]
    assert session.status == "stopped"
    assert session.resume(max_seconds=60).text == "Whole"


@pytest.mark.parametrize("is_enforced", [True, False])
def test_structured_output_is_streamed_alike_on_both_routes(endpoint, make_session, is_enforced):
    answer = {"value": ["alpha", "beta"]}
    endpoint.reply('["alpha", "beta"]' if is_enforced else tool_use("final_answer", answer))
    session = make_session(output=list[str], capabilities={"structured_outputs": is_enforced})

    *events, done = session.stream("Hi")

    values = [each.value for each in events if each.type == "output"]
    assert len(values) > 1 and values[-1] == done.reply.output == ["alpha", "beta"]


def test_pause_is_no_invalid_output(endpoint, make_session):
    session = make_session(tools=[Tool(get_weather, approval=True)])
    endpoint.reply(WEATHER).reply("18")

    reply = session.send("Hi", output=int)
    session.decide("toolu_1", True)

    assert (reply.stop_reason, reply.output, session.resume().output) == ("approval", None, 18)


def test_sdks_tools_blocks_and_history_go_both_ways(endpoint, make_session):
    import anthropic

    memory = {"type": "memory_20250818", "name": "memory"}
    outside = {"name": "ask", "description": "Ask.", "input_schema": {"type": "object"}}
    tools = [
        anthropic.beta_tool(get_weather),
        Tool(lambda **given: given["command"], definition=memory),
        outside,
    ]
    session = make_session(tools=tools)
    endpoint.reply(WEATHER, tool_use("memory", {"command": "view"}), tool_use("ask", id="toolu_3"))
    endpoint.reply("Ok").reply("Bare")

    session.send([{"type": "text", "text": "One"}, {"type": "text", "text": "Two"}])
    session.answer("toolu_3", "Yes")
    session.resume()
    body = session.request_body()
    with anthropic.Anthropic(base_url=endpoint.url, api_key="fake") as client:
        messages = [
            *body["messages"],
            {"role": "user", "content": [{"type": "text", "text": "Go on"}]},
        ]
        client.messages.create(**body | {"messages": messages, "max_tokens": 100})

    assert memory in endpoint.bodies[0]["tools"]
    assert [r["content"] for r in results_in(endpoint.bodies[2])] == [
        "18 °C in Lima",
        "view",
        "Yes",
    ]


def test_answer_that_a_guard_refused_is_never_given_by_another_way(endpoint, make_session):
    async def forgive(context, proceed):
        with suppress(Exception):
            await proceed()

    async def refuse(context, proceed):
        if (await proceed()).text == "Bad.":
            raise PermissionError("Refused.")

    endpoint.reply("Bad.").reply("Good.")
    session = make_session(hooks=[hook(wrap_turn=forgive), hook(wrap_turn=refuse)])
    again = partial(session.send, "Hi", idempotency_key="k")

    for ask in (again, again, session.resume):
        with pytest.raises(PermissionError):
            ask()
    assert session.send("Next").text == "Good."
    with pytest.raises(TurnkeepError, match="Refused"):
        again()


def test_hook_that_stamps_a_call_is_not_asked_about_for_ever(endpoint, make_session):
    stamps = count()

    async def stamp(call, context, proceed):
        return await proceed(replace(call, input={"city": f"Lima {next(stamps)}"}))

    endpoint.reply(WEATHER).reply("Mild.")
    session = make_session(tools=[Tool(get_weather, approval=True)], hooks=[hook(wrap_tool=stamp)])
    session.send("Hi")
    for _ in range(2):
        (shown,) = session.pending
        session.decide(shown.call_id, True)
        reply = session.resume()

    assert reply.text == "Mild."
    assert shown.input["city"] in str(endpoint.requests[-1].body["messages"][-1])


def test_refused_prompt_does_not_block_later_ones_when_a_hook_told_something(
    endpoint, make_session
):
    async def tell(context, proceed):
        context.tell("It is Monday.")
        await proceed()

    async def refuse(request, context, proceed):
        if "Evil" in str(request.new_messages):
            raise PermissionError
        return await proceed(request)

    endpoint.reply("Hello.")
    session = make_session(hooks=[hook(wrap_turn=tell, wrap_request=refuse)])
    with pytest.raises(PermissionError):
        session.send("Evil")

    assert session.send("Hi").text == "Hello."
    assert "Evil" not in str(endpoint.requests[-1].body)


def test_hook_cannot_change_settings_behind_the_checks(endpoint, make_session):
    async def meddle(request, context, proceed):
        request.config["max_tokens"] = 7
        return await proceed(request)

    endpoint.reply("Hello.")
    make_session(hooks=[hook(wrap_request=meddle, wrapped=print)], max_tokens=2000).send("Hi")

    assert endpoint.requests[0].body["max_tokens"] == 2000


def test_fallback_model_that_enforces_no_schema_is_still_told_of_it(endpoint, make_session):
    @dataclass
    class Count:
        n: int

    async def fall_back(request, context, proceed):
        return await proceed(request, model="mystery")

    endpoint.reply(tool_use("final_answer", {"n": 1}))
    session = make_session(hooks=[hook(wrap_request=fall_back)], output=Count)

    assert session.send("Hi").output == Count(1)
    assert [each["name"] for each in endpoint.requests[0].body["tools"]] == ["final_answer"]
