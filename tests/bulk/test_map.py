import asyncio
import contextvars
import threading
import time
from dataclasses import dataclass

import pytest
from msgspec.structs import replace
from support import results_in, types_in

from anthropic_plugins import AnthropicProvider
from turnkeep import Agent, ConfigError, OutputError, ProviderError, SessionBusy, ToolContext
from turnkeep.bulk import rate_limiter
from turnkeep.store import sessions
from turnkeep.testing import Raw, Script, tool_use

PROMPTS = [f"prompt {number}" for number in range(12)]


@dataclass
class City:
    name: str


def texts(results):
    return {key: getattr(result, "text", result) for key, result in results}


def limited(seconds):
    return Raw.error(429, "rate_limit_error", "Slow down", {"retry-after": str(seconds)})


@pytest.mark.parametrize(
    ("inputs", "expected"),
    [
        (["a", "b"], {0: "A", 1: "B"}),
        ({"x": "a", ("y", 1): {"prompt": "b"}}, {"x": "A", ("y", 1): "B"}),
        ((pair for pair in [("x", "a")]), {"x": "A"}),
        ([], {}),
    ],
)
def test_each_input_gets_its_own_result(echo, make_agent, inputs, expected):
    assert texts(make_agent(store=None).map(inputs)) == expected


async def test_async_twin_gives_the_same_and_stores_nothing_without_a_name(echo, make_agent):
    agent = make_agent()

    assert texts([each async for each in agent.amap(["a", "b"])]) == {0: "A", 1: "B"}
    assert await agent.sessions.alist() == []


def test_real_server_answers_side_by_side(live):
    results = dict(Agent(**live).map(["Hi"] * 4, concurrency=2))

    assert [reply.stop_reason for reply in results.values()] == ["end_turn"] * 4


def test_bad_input_fails_alone(endpoint, make_agent, tmp_path):
    refusal = Raw.error(400, "invalid_request_error", "No")
    endpoint.responder = lambda r: refusal if b"refused" in r.data else Script(["Fine"])
    absent = {"prompt": "Read", "attachments": [tmp_path / "absent.pdf"]}

    results = dict(make_agent().map(["good", "refused", " ", absent], job="mixed"))

    kinds = [type(results[key]).__name__ for key in range(4)]
    assert kinds == ["Reply", "ProviderError", "ConfigError", "ConfigError"]


@pytest.mark.parametrize(
    ("inputs", "options", "words"),
    [
        ("one prompt", {}, "a list of prompts"),
        ([("k", "a"), ("k", "b")], {}, "used before"),
        (["a", {"promt": "b"}], {}, "Did you mean 'prompt'"),
        (["a", 7], {}, "not a int"),
        ({object(): "a"}, {"job": "j"}, "not JSON"),
        (["a"], {"concurrency": 0}, "concurrency"),
        (["a"], {"job": ""}, "name"),
        (["a"], {"output": {"type": 7}}, "schema"),
    ],
)
def test_bad_job_is_refused_before_anything_is_paid(endpoint, make_agent, inputs, options, words):
    with pytest.raises(ConfigError, match=words):
        make_agent().map(inputs, **options)
    assert endpoint.requests == []


def test_named_job_needs_a_store(make_agent):
    with pytest.raises(ConfigError, match="needs a store"):
        make_agent(store=None).map(["a"], job="j")


def test_attachments_context_and_the_callers_variables_reach_the_turn(endpoint, make_agent):
    variable = contextvars.ContextVar("variable")
    variable.set("outer")

    def whose(context: ToolContext[str]) -> str:
        """Say whose turn it is."""
        return f"{context.value} {variable.get()}"

    endpoint.reply(tool_use("whose")).reply("Done")
    given = {"prompt": "Read", "attachments": [b"%PDF-1.4"], "context": "Ada"}

    assert texts(make_agent(tools=[whose]).map([given])) == {0: "Done"}
    assert "document" in types_in(endpoint.bodies[0])
    assert results_in(endpoint.bodies[1])[0]["content"] == "Ada outer"


def test_exactly_concurrency_requests_are_out_at_once(endpoint, make_agent):
    together, out, most = threading.Barrier(3), set(), []

    def respond(request):
        out.add(id(request))
        together.wait(60)
        most.append(len(out))
        out.discard(id(request))
        return Script(["Fine"])

    endpoint.responder = respond

    assert set(texts(make_agent().map(PROMPTS, concurrency=3)).values()) == {"Fine"}
    assert max(most) == 3


def test_leaving_the_loop_hangs_up_and_starts_no_more(endpoint, make_agent):
    endpoint.responder = lambda r: Script(["Hi"], fault=None if b"prompt 0" in r.data else "stall")
    results = make_agent().map(PROMPTS, concurrency=2)

    assert next(results)[0] == 0
    endpoint.wait_for_request(3)
    results.close()

    stalled = [each for each in endpoint.requests if b"prompt 0" not in each.data]
    assert [each.hung_up.wait(60) for each in stalled] == [True, True]


async def test_cancelling_the_reader_frees_the_job(endpoint, echo, make_agent):
    endpoint.reply("Never", fault="stall")
    agent = make_agent()
    reader = asyncio.ensure_future(anext(agent.amap(["a"], job="j")))
    await asyncio.to_thread(endpoint.wait_for_request)
    with pytest.raises(SessionBusy, match="running already"):
        await anext(make_agent().amap(["a"], job="j"))

    reader.cancel()
    await asyncio.wait([reader])

    assert texts([each async for each in agent.amap(["a"], job="j")]) == {0: "A"}


def test_run_that_loses_the_race_to_make_the_job_is_not_told_to_rename_it(
    echo, make_agent, monkeypatch
):
    insert = sessions.insert

    def after_a_rival(sql, row):
        insert(sql, replace(row, key=f"rival of {row.key}"))
        return insert(sql, row)

    monkeypatch.setattr(sessions, "insert", after_a_rival)

    assert texts(make_agent().map(["a"], job="j")) == {0: "A"}


def test_error_of_the_callers_own_code_is_raised_as_it_is(endpoint, make_agent):
    def stop(call, error):
        raise KeyError("stop")

    def broken() -> str:
        """Fails."""
        raise ValueError

    endpoint.responder = lambda _: Script([tool_use("broken")])

    with pytest.raises(KeyError, match="stop"):
        list(make_agent(tools=[broken], on_tool_error=stop).map(PROMPTS))


def test_one_429_holds_back_the_workers_that_were_not_refused(endpoint, make_agent, monkeypatch):
    arrivals, both_out, slowed = [], threading.Barrier(2), threading.Event()
    send = AnthropicProvider.send

    async def noting_a_refusal(*arguments):
        try:
            await send(*arguments)
        except ProviderError:
            slowed.set()  # The job hears of it before its loop runs anything else.
            raise

    monkeypatch.setattr(AnthropicProvider, "send", noting_a_refusal)

    def respond(request):
        arrivals.append(time.monotonic())
        if not slowed.is_set():
            both_out.wait(60)
            if b"prompt 0" in request.data:
                return limited(1)
            slowed.wait(60)
        return Script(["Fine"])

    endpoint.responder = respond

    results = texts(make_agent(max_retries=0).map(PROMPTS[:4], concurrency=2))

    assert results == dict.fromkeys(range(4), "Fine")
    assert min(arrivals[2:]) - arrivals[1] >= 1


def test_endpoint_that_never_relents_is_not_asked_for_every_input(
    endpoint, make_agent, monkeypatch
):
    monkeypatch.setattr(rate_limiter, "FIRST_SECONDS", 0.001)
    endpoint.responder = lambda _: limited(0)

    results = dict(make_agent().map(PROMPTS * 10, concurrency=2))

    assert len(results) == 120
    assert {(each.category, each.retryable) for each in results.values()} == {("rate_limit", True)}
    assert len(endpoint.requests) < 50


def test_spend_limit_is_not_waited_for(endpoint, make_agent):
    error = {"type": "rate_limit_error", "details": {"error_code": "enforced_spend_limit_reached"}}
    endpoint.responder = lambda _: Raw({"error": error}, 429)

    [(_, result)] = make_agent().map(["a"])

    assert isinstance(result, ProviderError)
    assert len(endpoint.requests) == 1


def test_named_job_asks_only_for_what_failed_changed_or_is_new(
    endpoint, echo, make_agent, tmp_path
):
    (file := tmp_path / "notes.txt").write_text("old")
    inputs = {"failed": "a", "same": "b", "changed": "c"}
    inputs["file"] = {"prompt": "d", "attachments": [file]}
    endpoint.fail(400, "invalid_request_error")
    list(make_agent().map(inputs, job="j", concurrency=1))
    file.write_text("new")

    results = texts(make_agent().map(inputs | {"changed": "e", "new": "f"}, job="j", concurrency=1))

    assert results == {"failed": "A", "same": "B", "changed": "E", "file": "D", "new": "F"}
    assert echo()[4:] == ["a", "e", "d", "f"]
    assert all(len(body["messages"]) == 1 for body in endpoint.bodies)


def test_turn_that_broke_after_its_tool_goes_on_without_running_it_again(endpoint, make_agent):
    ran = []

    def charge() -> str:
        """Charge the card."""
        ran.append(1)
        return "charged"

    endpoint.reply(tool_use("charge")).fail(400, "invalid_request_error").reply("Done")
    runs = [texts(make_agent(tools=[charge]).map(["Pay"], job="j"))[0] for _ in range(3)]

    assert isinstance(runs[0], ProviderError)
    assert (runs[1:], ran, len(endpoint.requests)) == (["Done", "Done"], [1], 3)


def test_output_is_read_again_from_the_store(endpoint, make_agent):
    endpoint.responder = lambda r: Script(['{"name": "Oslo"}' if b"Norway" in r.data else "No"])

    for _ in range(2):
        results = dict(make_agent(output_retries=1).map(["Norway", "?"], output=City, job="j"))

        assert results[0].output == City("Oslo")
        assert isinstance(results[1], OutputError)
    assert len(endpoint.requests) == 3


def test_jobs_sessions_are_listed_under_its_name_and_in_no_folder(echo, make_agent):
    agent = make_agent()
    list(agent.map(["a"], job="j"))

    listed = agent.sessions.list(owner="job:j")

    assert {(each["title"], each["folder"]) for each in listed} == {("a", None), ("Job j", None)}
