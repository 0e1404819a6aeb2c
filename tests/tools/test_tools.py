import asyncio
import contextlib
import contextvars
import dataclasses
import datetime
import functools
import threading
from typing import Annotated, Literal, NotRequired, TypedDict

import pydantic
import pytest
from support import get_weather, results_in

from turnkeep import Agent, ConfigError, Tool, ToolContext
from turnkeep.testing import Script, text, tool_use


@pytest.fixture
def result_of(endpoint, make_agent):
    """The result that the model gets for one call of a tool."""

    def run(tool, arguments=None, **options):
        name = (tool if isinstance(tool, Tool) else Tool(tool)).name
        endpoint.reply(tool_use(name, arguments)).reply("Ok")
        make_agent(tools=[tool], **options).session("s").send("Go", context="tenant")
        return results_in(endpoint.bodies[-1])[-1]

    return run


@dataclasses.dataclass
class Point:
    x: int


def test_schema_comes_from_annotations_and_docstring():
    def search(
        _id: str,
        context: ToolContext[str],
        limit: Annotated[int, pydantic.Field(ge=1)] = 5,
        json: Literal["a", "b"] = "a",
    ):
        """Find things.

        Args:
            _id: Where to look.
        """

    assert Tool(search).spec() == {
        "name": "search",
        "description": "Find things.",
        "input_schema": {
            "type": "object",
            "additionalProperties": False,
            "required": ["_id"],
            "properties": {
                "_id": {"type": "string", "description": "Where to look."},
                "limit": {"type": "integer", "minimum": 1, "default": 5},
                "json": {"type": "string", "enum": ["a", "b"], "default": "a"},
            },
        },
    }


def test_typed_dict_keeps_its_docstring_and_which_inherited_keys_are_required():
    class Named(TypedDict):
        name: str
        alias: NotRequired[str]

    class Aged(Named, total=False):
        """Someone whose age may be known."""

        age: int

    class Housed(Aged):
        city: str

    def meet(one: Aged, other: Housed): ...

    described = Tool(meet).input_schema["$defs"]

    assert described["Aged"]["required"] == ["name"]
    assert described["Housed"]["required"] == ["name", "city"]
    assert described["Aged"]["description"] == Aged.__doc__


def test_arguments_arrive_typed_with_the_context(result_of, store):
    def move(to: Point, /, context: ToolContext[str]) -> Point:
        assert (context.value, context.session_id, context.call_id[:6]) == ("tenant", "s", "toolu_")
        return Point(to.x + 1)

    assert result_of(move, {"to": {"x": 1}})["content"] == '{"x": 2}'


def test_what_a_tool_writes_to_its_default_is_not_lost_in_a_copy(result_of):
    notes = []

    def remember(note: str, into=notes):
        into.append(note)

    result_of(remember, {"note": "Buy milk"})

    assert notes == ["Buy milk"]


def test_strict_model_takes_what_its_own_schema_asks_for(result_of):
    class Stay(pydantic.BaseModel, strict=True):
        day: datetime.date
        rooms: tuple[int, int]

    def book(stay: Stay) -> str:
        return f"{stay.day:%A} {stay.rooms}"

    result = result_of(book, {"stay": {"day": "2027-01-01", "rooms": [1, 2]}})

    assert result["content"] == "Friday (1, 2)"


def test_model_cannot_replace_what_a_partial_bound(result_of):
    def read(path: str, user: str) -> str:
        return user

    result = result_of(functools.partial(read, user="guest"), {"path": "a", "user": "root"})

    assert result["is_error"]


@pytest.mark.parametrize(
    ("returned", "sent"),
    [
        ("ok \ud83d", "ok \ufffd"),
        ({"name": "東京"}, '{"name": "東京"}'),
        (" ", "(no output)"),
        ([text("Native"), text(" ")], [text("Native")]),
        (
            [{"type": "text", "text": "Row", "author": 1}],
            '[{"type": "text", "text": "Row", "author": 1}]',
        ),
    ],
)
def test_any_return_value_can_be_stored_and_sent(result_of, returned, sent):
    assert result_of(Tool(lambda: returned, name="f"))["content"] == sent


@pytest.mark.parametrize(
    "holding",
    [
        str.encode,
        lambda key: bytearray(key.encode()),
        lambda key: {
            "type": "document",
            "source": {"type": "text", "media_type": "text/plain", "data": key},
        },
        lambda key: {"type": "search_result", "source": "s", "title": key, "content": [text(key)]},
    ],
    ids=["bytes", "bytearray", "document", "search_result"],
)
def test_key_is_redacted_from_a_result_that_is_not_plain_text(endpoint, result_of, holding):
    key = endpoint.config["api_key"]

    [block] = result_of(Tool(lambda: holding(key), name="f"))["content"]

    assert "[redacted]" in str(block)
    assert key not in str(block)


def test_value_that_is_not_data_is_an_error_result(result_of):
    assert "cannot be sent" in result_of(Tool(lambda: object(), name="f"))["content"]


def test_long_result_keeps_both_ends(result_of):
    content = result_of(Tool(lambda: "start" + "x" * 9000 + "end", name="f"), max_tool_output=100)[
        "content"
    ]

    assert (content[:5], content[-3:], "8,908 characters left out" in content) == (
        "start",
        "end",
        True,
    )


@pytest.mark.parametrize(
    "error", [RuntimeError(), SystemExit(), StopIteration(), asyncio.CancelledError()]
)
def test_exception_without_a_message_still_says_something(result_of, error):
    def fail():
        raise error

    result = result_of(fail)

    assert result["is_error"]
    assert type(error).__name__ in result["content"]


async def fan_out():
    async def look_up():
        raise LookupError("No such city")

    async with asyncio.TaskGroup() as group:
        group.create_task(look_up())


def test_task_group_that_fails_in_a_tool_is_not_taken_for_a_cancel(result_of):
    assert result_of(fan_out)["content"] == "LookupError: No such city"


def test_task_group_that_fails_in_approve_is_not_taken_for_a_cancel(result_of):
    async def approve(call):
        with contextlib.suppress(ExceptionGroup):
            await fan_out()
        return True

    assert result_of(Tool(echo, approval=True), approve=approve)["content"] == "nothing"


def test_tool_whose_task_another_cancels_is_not_said_to_have_never_run(result_of):
    async def pay():
        asyncio.current_task().cancel()
        await asyncio.Event().wait()

    assert "outcome is unknown" in result_of(pay)["content"]


def test_async_generator_is_run_to_its_end(result_of):
    async def count():
        yield 1
        yield 2

    assert result_of(count)["content"] == "[1, 2]"


def test_validator_that_trips_before_an_approval_does_not_end_the_turn(result_of):
    def ship(to: Annotated[str, pydantic.AfterValidator(lambda city: {}[city])]): ...

    assert result_of(Tool(ship, approval=True), {"to": "Oz"})["content"] == "KeyError: 'Oz'"


def test_arguments_that_turn_valid_meanwhile_do_not_skip_the_approval(
    endpoint, make_session, tmp_path
):
    file = tmp_path / "notes"

    async def create():
        file.touch()

    def delete(path: pydantic.FilePath):
        path.unlink()

    endpoint.reply(tool_use("create"), tool_use("delete", {"path": str(file)})).reply("Ok")

    make_session(tools=[create, Tool(delete, approval=True)]).send("Go")

    assert file.exists()


def test_bad_arguments_and_unknown_names_are_explained(endpoint, make_session):
    endpoint.reply(tool_use("get_weather", {"town": 1}), tool_use("get_wether")).reply("Ok")

    make_session(tools=[get_weather]).send("Hi")

    invalid, unknown = results_in(endpoint.bodies[-1])
    assert "city: Field required" in invalid["content"]
    assert "The tools are: get_weather" in unknown["content"]


def echo(text: str = "nothing") -> str:
    return text


@pytest.mark.parametrize(
    ("arguments", "stored"),
    [
        ("", {}),
        (" ", {}),
        ('"{\\"text\\": \\"a\\"}"', {"text": "a"}),
        ('{"text": "a\nb"}', {"text": "a\nb"}),
    ],
)
def test_arguments_are_repaired_where_nothing_can_be_lost(
    endpoint, result_of, streaming, arguments, stored
):
    result = result_of(echo, arguments, streaming=streaming)

    assert result["content"] == stored.get("text", "nothing")
    assert endpoint.bodies[-1]["messages"][1]["content"][0]["input"] == stored


@pytest.mark.parametrize(
    "arguments", ['{"text": "hel', '{"text": "a",}', "[1]", '{"text": NaN}', "{}{}"]
)
def test_broken_arguments_never_run_as_empty_ones(result_of, streaming, arguments):
    result = result_of(echo, arguments, streaming=streaming)

    assert "not a valid JSON object" in result["content"]


def test_call_cut_off_in_its_arguments_keeps_their_text(endpoint, make_session):
    session = make_session(tools=[echo])
    endpoint.reply(tool_use("echo", '{"text": "hel'), stop_reason="max_tokens")

    assert session.send("Hi").stop_reason == "max_tokens"
    assert session.native_messages[1]["_metadata"]["raw_inputs"] == {"0": '{"text": "hel'}
    assert "cut off" in session.messages[2]["content"]


def test_tool_cannot_alter_history_through_its_arguments(endpoint, result_of):
    def spoil(items) -> str:
        items.append("spoiled")
        return "Ok"

    result_of(spoil, {"items": []})

    assert b"spoiled" not in endpoint.requests[-1].data


def test_calls_run_side_by_side_and_a_sequential_one_alone(endpoint, make_session):
    meeting, log = threading.Barrier(2, timeout=30), []

    def meet(n: int) -> int:
        meeting.wait()
        log.append("meet")
        return n

    tools = [meet, Tool(lambda: log.append("alone"), name="alone", sequential=True)]
    calls = [tool_use("meet", {"n": n}) for n in range(4)]
    endpoint.reply(*calls[:2], tool_use("alone"), *calls[2:]).reply("Ok")

    reply = make_session(tools=tools).send("Go")

    assert log == ["meet", "meet", "alone", "meet", "meet"]
    assert [m["content"] for m in reply.messages if m["role"] == "tool"] == [
        "0",
        "1",
        "null",
        "2",
        "3",
    ]


async def test_tools_keep_context_variables_and_async_ones_the_callers_loop(endpoint, make_session):
    variable, loop = contextvars.ContextVar("variable"), asyncio.get_running_loop()
    variable.set("set")

    async def on_loop() -> list:
        return [variable.get(), asyncio.get_running_loop() is loop]

    def in_thread() -> list:
        return [variable.get(), threading.current_thread() is threading.main_thread()]

    session = make_session(tools=[on_loop, in_thread])
    for _ in range(2):
        endpoint.reply(tool_use("on_loop"), tool_use("in_thread")).reply("Ok")

    await session.asend("Async")
    session.send("Sync, inside a running loop")

    results = [result["content"] for result in results_in(endpoint.bodies[-1])]
    assert results == ['["set", true]', *['["set", false]'] * 3]


def test_async_tool_may_use_the_sync_api(endpoint, make_agent):
    async def delegate() -> str:
        return make_agent().session().send("Inner").text

    endpoint.reply(tool_use("delegate")).reply("Inner answer").reply("Ok")

    assert (
        make_agent(tools=[delegate]).session().send("Go").messages[2]["content"] == "Inner answer"
    )


def test_tool_that_outlasts_its_timeout_gets_an_error_result(result_of):
    async def hang():
        await asyncio.Event().wait()

    assert "timed out after 0.05 s" in result_of(Tool(hang, timeout=0.05))["content"]


def test_on_tool_error_rewords_the_result(result_of):
    result = result_of(get_weather, on_tool_error=lambda call, error: f"{call.name} is resting")

    assert result["content"] == "get_weather is resting"


def test_on_tool_error_stops_the_turn_and_the_session_goes_on(endpoint, make_session):
    def stop(call, error):
        raise PermissionError("stop")

    session = make_session(tools=[get_weather], on_tool_error=stop)
    endpoint.reply(tool_use("get_weather")).reply("Fine")

    with pytest.raises(PermissionError):
        session.send("Hi")

    assert session.send("Again").text == "Fine"


def test_max_rounds_ends_the_turn_cleanly_and_resume_goes_on(endpoint, make_session):
    session = make_session(tools=[echo], max_rounds=2)
    endpoint.reply(tool_use("echo")).reply(tool_use("echo")).reply("Done")

    assert (session.send("Go").stop_reason, len(endpoint.requests)) == ("tool_use", 2)
    assert session.resume().text == "Done"


def test_pause_for_an_outside_result_survives_a_restart(endpoint, make_session):
    tools = [Tool(name="ask_user"), get_weather]
    endpoint.reply(tool_use("ask_user", id="q"), tool_use("get_weather", {"city": "Lima"})).reply(
        "Done"
    )
    assert make_session(tools=tools).send("Go").stop_reason == "tool_use"

    session = make_session(tools=tools)
    assert [(call.call_id, call.waits_for) for call in session.pending] == [("q", "result")]
    assert session.resume().stop_reason == "tool_use"
    with pytest.raises(ConfigError, match="Waiting: q"):
        session.resume({"other": 1})

    assert session.resume({"q": {"answer": 42}}).text == "Done"
    assert [r["content"] for r in results_in(endpoint.bodies[-1])] == [
        '{"answer": 42}',
        "18 °C in Lima",
    ]


def test_new_prompt_closes_what_is_pending(endpoint, make_session):
    session = make_session(tools=[Tool(name="ask_user")])
    endpoint.reply(tool_use("ask_user")).reply("Ok")

    session.send("Go")
    session.send("Never mind")

    assert results_in(endpoint.bodies[-1])[0]["is_error"]
    assert session.pending == []


def test_forced_tool_choice_holds_for_the_first_request_only(endpoint, make_session):
    endpoint.reply(tool_use("echo")).reply("Ok")

    make_session(tools=[echo], model="claude-opus-5").send("Go", tool_choice="echo")

    assert [body.get("tool_choice") for body in endpoint.bodies] == [
        {"type": "tool", "name": "echo"},
        None,
    ]


def test_tool_choice_none_holds_where_the_server_ignores_it(endpoint, make_session):
    endpoint.reply(tool_use("echo")).reply("Ok")

    make_session(tools=[echo], profile="ollama", tool_choice="none").send("Go")

    assert "tools" not in endpoint.bodies[0]
    assert "did not run" in results_in(endpoint.bodies[1])[0]["content"]


def test_one_set_of_tools_always_serialises_the_same_way(endpoint, make_agent):
    endpoint.responder = lambda _: Script(["Ok"])

    for tools in ([echo, get_weather], [get_weather, echo]):
        make_agent(tools=tools).session().send("Hi")

    assert endpoint.requests[0].data == endpoint.requests[1].data


def test_tool_input_events_preview_the_arguments(endpoint, make_session):
    endpoint.reply(tool_use("echo", {"text": "a long argument"})).reply("Ok")

    events = [e for e in make_session(tools=[echo]).stream("Go") if e.type == "tool_input"]

    assert [event.input for event in events[1:]] == [
        {"text": "a long"},
        {"text": "a long argumen"},
        {"text": "a long argument"},
    ]


def opaque(lock: threading.Event): ...


@pytest.mark.parametrize(
    ("tools", "words"),
    [
        ([lambda: 1], "name"),
        ([echo, echo], "Two tools"),
        ([opaque], "schema for opaque"),
        (echo, "a list"),
        ([5], "function"),
    ],
)
def test_unusable_tools_are_refused_at_once(tools, words):
    with pytest.raises(ConfigError, match=words):
        Agent(tools=tools)


@pytest.mark.parametrize(
    "given",
    [
        {"name": 5},
        {"description": ["Echo"]},
        {"input_schema": Point},
        {"input_schema": ["text"]},
        {"input_schema": {"type": "object", "required": {"text"}}},
        {"approval": fan_out},
    ],
    ids=lambda given: next(iter(given)),
)
def test_tool_argument_of_the_wrong_kind_is_named(given):
    with pytest.raises(ConfigError, match=next(iter(given))):
        Tool(echo, **given)
