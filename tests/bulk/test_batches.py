import threading
from dataclasses import dataclass

import anthropic
import pytest
from support import get_weather, results_in

from anthropic_plugins.api.batches import Batches
from turnkeep import ConfigError, OutputError, ProviderError
from turnkeep.bulk import batcher
from turnkeep.testing import Raw, Script, tool_use


@dataclass
class City:
    name: str


@pytest.fixture(autouse=True)
def quick_polls(monkeypatch):
    monkeypatch.setattr(batcher, "FIRST_POLL_SECONDS", 0.005)


@pytest.fixture(params=[None, "job"], ids=["unnamed", "named"])
def run(request, make_agent):
    def run(inputs, output=None, **settings):
        return dict(
            make_agent(**settings).map(inputs, output=output, job=request.param, batch=True)
        )

    return run


def errored(kind):
    return {"type": "errored", "error": {"type": "error", "error": {"type": kind, "message": "No"}}}


def test_one_batch_answers_all_and_each_result_finds_its_key(batches, endpoint, run):
    results = run({"x": "a", "y": "b", "z": "a"})

    assert {key: reply.text for key, reply in results.items()} == {"x": "A", "y": "B", "z": "A"}
    assert (batches.prompts, endpoint.requests, batches.cancelled) == ([["a", "a", "b"]], [], [])


def test_reply_costs_half_of_an_ordinary_one(batches, echo, make_agent, run):
    ordinary = make_agent().session().send("a").usage.cost

    assert run(["a"])[0].usage.cost == pytest.approx(ordinary / 2)


def test_submission_equals_that_of_the_sdks_own_operation(batches, endpoint, make_agent):
    list(make_agent().map(["a"], batch=True))
    key = endpoint.config["api_key"]
    with anthropic.Anthropic(base_url=endpoint.url, api_key=key) as client:
        client.messages.batches.create(requests=batches.batches["msgbatch_0"])

    posts = [each for each in endpoint.other_requests if each.method == "POST"]
    ours, theirs = ((each.path, each.headers["authorization"], each.body) for each in posts)
    assert ours == theirs


@pytest.mark.parametrize(("limit", "value"), [("most_requests", 2), ("most_bytes", 2500)])
def test_large_job_is_cut_into_batches(batches, run, monkeypatch, limit, value):
    monkeypatch.setattr(Batches, limit, value)

    results = run([letter * 1000 for letter in "abcde"])

    assert [results[key].text[0] for key in range(5)] == list("ABCDE")
    assert max(map(len, batches.prompts)) == 2


def test_each_round_of_tools_is_another_batch(batches, run):
    call = tool_use("get_weather", {"city": "Oslo"})
    batches.answer = lambda body: Script(
        [call] if "Weather?" in str(body["messages"]) and not results_in(body) else ["Done"]
    )

    results = run(["Weather?", "Hi"], tools=[get_weather])

    assert batches.prompts == [["Hi", "Weather?"], ["Weather?"]]
    assert (results[0].text, results[0].usage.output_tokens) == ("Done", 10)
    assert [message["role"] for message in results[0].messages][::3] == ["user", "assistant"]


@pytest.mark.parametrize("limit", [{"max_rounds": 3}, {"max_cost": 0.0001}])
def test_limits_hold_across_batches(batches, run, limit):
    batches.answer = lambda _: Script([tool_use("get_weather", {"city": "Oslo"})])

    reply = run(["Weather?"], tools=[get_weather], **limit)[0]

    assert reply.stop_reason == "tool_use"
    per_round = reply.usage.cost / len(batches.batches)
    assert len(batches.batches) == limit.get("max_rounds") or (
        reply.usage.cost - per_round < limit["max_cost"] <= reply.usage.cost
    )


def test_invalid_output_is_asked_for_again_a_bounded_number_of_times(batches, run):
    def answer(body):
        is_mended = "Norway" in str(body["messages"]) and len(body["messages"]) > 1
        return Script(['{"name": "Oslo"}' if is_mended else "No"])

    batches.answer = answer

    results = run(["Norway", "?"], City, output_retries=2)

    assert results[0].output == City("Oslo")
    assert isinstance(results[1], OutputError)
    assert batches.prompts == [["?", "Norway"], ["?", "Norway"], ["?"]]


@pytest.mark.parametrize(
    ("result", "category", "submissions"),
    [
        (errored("invalid_request_error"), "invalid_request", 1),
        (errored("overloaded_error"), "overloaded", 3),
        ({"type": "expired"}, "timeout", 3),
        ({"type": "canceled"}, "cancelled", 1),
        ({"type": "succeeded", "message": {"content": []}}, "protocol", 1),
        ({"type": "new"}, "protocol", 1),
    ],
)
def test_request_that_failed_is_sent_again_only_if_that_may_help(
    batches, run, result, category, submissions
):
    batches.answer = lambda body: result if "bad" in str(body["messages"]) else Script(["Fine"])

    results = run(["good", "bad"])

    assert (results[0].text, results[1].category) == ("Fine", category)
    assert batches.prompts == [["bad", "good"]] + [["bad"]] * (submissions - 1)


def test_refused_batch_fails_each_of_its_inputs(endpoint, run):
    endpoint.routes["/v1/messages/batches"] = lambda _: Raw.error(403, "permission_error", "No")

    assert [each.category for each in run(["a", "b"]).values()] == ["permission"] * 2


def test_batch_whose_answer_was_lost_is_found_and_not_sent_twice(batches, run):
    batches.on_submit = lambda: Raw("Bad gateway", 502)

    assert run(["a"])[0].text == "A"
    assert len(batches.batches) == 1


def test_results_that_are_cut_short_are_fetched_again_not_paid_again(batches, endpoint, run):
    whole, cuts = endpoint.routes["/v1/messages/batches/"], [Raw("")]
    endpoint.routes["/v1/messages/batches/"] = lambda request: (
        cuts.pop() if cuts and request.path.endswith("results") else whole(request)
    )

    assert run(["a"])[0].text == "A"
    assert len(batches.batches) == 1


@pytest.mark.parametrize(("job", "cancelled"), [(None, ["msgbatch_0"]), ("job", [])])
def test_stopped_job_cancels_its_batch_only_if_nobody_could_collect_it(
    batches, make_agent, job, cancelled
):
    agent, polled = make_agent(), threading.Event()
    batches.is_held, batches.on_poll = True, polled.set
    threading.Thread(target=lambda: polled.wait(60) and agent.close()).start()

    with pytest.raises(Exception, match="was cancelled"):
        list(agent.map(["a"], job=job, batch=True))

    assert batches.cancelled == cancelled


@pytest.mark.parametrize("is_gone", [False, True])
def test_next_run_collects_the_batch_and_sends_only_what_it_lacks(batches, make_agent, is_gone):
    batches.on_poll = lambda: Raw.error(401, "authentication_error", "Key rotated")
    with pytest.raises(ProviderError, match="Key rotated"):
        list(make_agent().map(["a"], job="j", batch=True))
    batches.on_poll = lambda: None
    if is_gone:
        batches.batches.clear()

    for _ in range(2):
        results = dict(make_agent().map(["a", "b"], job="j", batch=True))

        assert (results[0].text, results[1].text) == ("A", "B")
        assert sorted(batches.prompts) == [["a"], ["b"]]


def test_endpoint_without_batches_is_refused_first(endpoint, make_agent):
    with pytest.raises(ConfigError, match="no batches"):
        make_agent(profile="ollama").map(["a"], batch=True)
