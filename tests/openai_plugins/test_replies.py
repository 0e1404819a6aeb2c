from collections import defaultdict
from concurrent.futures import ThreadPoolExecutor

import pytest
from reliability.machine import PIXEL
from support import get_weather

from turnkeep import Attachment, ConfigError, ProviderError, ProviderRequestCancelled
from turnkeep.testing import Raw, Script, thinking, tool_use

MESSAGE = {"type": "message", "id": "m", "content": [{"type": "output_text", "text": "🙂"}]}
REFUSED = "invalid_request_error"


def delta(text):
    return {"type": "response.output_text.delta", "output_index": 0, "delta": text}


def ending(status="completed", **fields):
    return {"type": f"response.{status}", "response": {"status": status, "output": [], **fields}}


def refusing(endpoint, held, words):
    def respond(request):
        return Raw.error(400, REFUSED, words) if held in request.data else Script(["Fine"])

    endpoint.responder = respond


def test_reasoning_and_arguments_are_shown_as_they_come(endpoint, make_session, streaming):
    thought = {"type": "reasoning", "id": "r", "summary": [{"text": "One"}, {"text": "Two"}]}
    endpoint.checks = False
    endpoint.reply(thought, tool_use("get_weather", {"city": "Trondheim"})).reply("Done")

    *events, done = make_session(tools=[get_weather], streaming=streaming).stream("Go")

    shown = "".join(event.text for event in events if event.type == "reasoning")
    assert shown == done.reply.messages[1]["metadata"]["reasoning"] == "One\n\nTwo"
    assert [e.input for e in events if e.type == "tool_input"][-1] == {"city": "Trondheim"}


def test_emoji_cut_between_deltas_is_shown_whole(endpoint, session):
    endpoint.play(Raw.events([delta("\ud83d"), delta("\ude42"), ending(output=[MESSAGE])]))

    assert [event.text for event in session.stream("Hi") if event.type == "text"] == ["🙂"]


@pytest.mark.parametrize(
    ("answer", "category"),
    [
        (Raw.events([delta("Half"), ending()]), "protocol"),
        (Raw.events([delta(1), ending(output=[MESSAGE])]), "protocol"),
        (Raw.events([ending(output=[{"type": "function_call", "name": 1}])]), "protocol"),
        (Raw.events([ending("failed", error={"code": "invalid_prompt"})]), "invalid_request"),
        (Raw.events([{"type": "error", "code": "insufficient_quota"}]), "billing"),
        (Raw({"error": {"code": "insufficient_quota"}}, 429), "billing"),
        (Raw({"status": "in_progress", "output": [MESSAGE]}), "protocol"),
        (Raw({"choices": []}), "protocol"),
        (Raw("<html>"), "protocol"),
    ],
)
def test_what_is_no_whole_reply_fails_once_and_is_not_stored(endpoint, session, answer, category):
    endpoint.play(answer)

    with pytest.raises(ProviderError) as caught:
        session.send("Hi")

    assert (caught.value.category, len(endpoint.requests)) == (category, 1)
    assert "assistant" not in [message["role"] for message in session.native_messages]


def test_failure_before_any_output_is_retried(endpoint, session):
    failed = Raw.events([ending("failed", error={"code": "server_error", "message": "Oops"})])
    endpoint.fail(429, retry_after="0").play(failed).reply("Hello")

    assert session.send("Hi").text == "Hello"


@pytest.mark.parametrize("reason", ["max_tokens", "refusal"])
def test_call_of_a_reply_that_ended_early_never_runs(endpoint, make_session, reason):
    endpoint.reply(thinking("Hm"), tool_use("get_weather", {"city": "A"}), stop_reason=reason)
    endpoint.reply(thinking("Only this"), stop_reason="max_tokens").reply("Fine")
    session = make_session(tools=[get_weather])

    assert session.send("Go").stop_reason == reason
    session.send("Again")
    assert session.send("Again").text == "Fine" and "°C" not in str(session.messages)


def test_prompt_that_a_server_cut_to_its_window_gets_no_answer(endpoint, make_session):
    endpoint.reply("Of half the prompt", usage={"input_tokens": 2048, "output_tokens": 5})

    with pytest.raises(ProviderError, match="too long"):
        make_session(model="own", context_window=2048).send("Hi")


@pytest.mark.parametrize(
    ("settings", "tier", "cost"),
    [
        ({"model": "gpt-5-nano"}, "default", (400 * 0.05 + 600 * 0.005 + 100 * 0.4) / 1e6),
        ({"model": "gpt-5-nano"}, "flex", (400 * 0.05 + 600 * 0.005 + 100 * 0.4) / 2e6),
        ({"model": "own", "prices": {"o*": {"input": 1, "output": 10}}}, None, 2000 / 1e6),
        ({"model": "own"}, None, None),
        ({"model": "gpt-5-nano"}, "unheard-of", None),
    ],
)
def test_cached_tokens_are_counted_and_priced_apart(endpoint, make_session, settings, tier, cost):
    told = {"input_tokens": 1000, "input_tokens_details": {"cached_tokens": 600}}
    endpoint.reply("Hello", usage=told | {"output_tokens": 100}, fields={"service_tier": tier})

    usage = make_session(**settings).send("Hi").usage

    assert (usage.input_tokens, usage.cache_read_tokens) == (400, 600)
    assert usage.cost == pytest.approx(cost)


def test_cost_limit_needs_a_price(make_session):
    with pytest.raises(ConfigError, match="price of own is not known"):
        make_session(model="own", max_cost=1).send("Hi")


def test_reasoning_that_cannot_be_decrypted_is_left_out_for_good(endpoint, make_session):
    endpoint.reply(thinking("Hm"), "One").reply(thinking("So"), "Two").reply("Three")
    make_session().send("Hi")
    endpoint.signer = "another organization"

    assert [make_session().send("And?").text for _ in range(2)] == ["Two", "Three"]

    assert len(endpoint.refusals) == 1 and b'"So"' in endpoint.requests[-1].data
    assert make_session().messages[1]["metadata"]["reasoning"] == "Hm"
    endpoint.refusals.clear()


def test_account_that_gets_no_summaries_is_asked_once(endpoint, session):
    words = "Your organization must be verified to generate reasoning summaries."
    refusing(endpoint, b'"summary":"auto"', words)

    assert [session.send("Hi").text for _ in range(2)] == ["Fine"] * 2
    assert len(endpoint.requests) == 3


@pytest.mark.parametrize("held", [b"input_image", b"Poison"])
def test_refused_result_loses_only_what_was_refused(endpoint, make_session, held):
    def look() -> list:
        return ["Poison", Attachment("dot.png", PIXEL)]

    endpoint.reply(thinking("Hm"), tool_use("look"))
    refusing(endpoint, held, "No")
    session = make_session(tools=[look])

    assert session.send("Go").text == "Fine"
    asked = len(endpoint.requests)
    assert session.send("Hi").text == "Fine" and len(endpoint.requests) == asked + 1
    assert (b"Poison" in endpoint.requests[-1].data) == (held != b"Poison")
    assert b'"Hm"' in endpoint.requests[-1].data


def test_passing_refusal_costs_no_reasoning(endpoint, session):
    endpoint.reply(thinking("Hm"), "One").fail(400, REFUSED, "No").reply("Two")
    session.send("Hi")

    assert session.send("And?").text == "Two" and endpoint.bodies[1] == endpoint.bodies[2]


def test_follower_who_joins_in_mid_stream_gets_the_turn_by_block(endpoint, make_session):
    call = tool_use("get_weather", {"city": "A"})
    endpoint.reply(thinking("Hm"), "Let me see.", call)
    endpoint.reply(thinking("So"), "It is warm today.", fault="stall")
    session, shown = make_session(tools=[get_weather]), defaultdict(str)
    with ThreadPoolExecutor() as pool:
        turn = pool.submit(session.send, "Go")
        endpoint.wait_for_request(2).waiting.wait(10)

        for event in session.follow():
            if event.type in ("text", "reasoning"):
                shown[event.round, event.block] += event.text
                if event.text.endswith("today."):
                    break
        session.cancel()

    assert isinstance(turn.exception(), ProviderRequestCancelled)
    assert shown == {(1, 0): "Hm", (1, 1): "Let me see.", (2, 0): "So", (2, 1): "It is warm today."}


def test_reply_that_broke_off_is_asked_for_again_and_both_tries_count(endpoint, session):
    endpoint.reply("Half of an answer", fault="cut").reply("Whole")

    reply = session.send("Hi")

    assert (reply.text, reply.usage.estimated) == ("Whole", True)
    assert endpoint.bodies[0] == endpoint.bodies[1] and reply.usage.output_tokens > 5
