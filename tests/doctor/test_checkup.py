"""Each verdict of the doctor, from an endpoint that has just that fault."""

import io
import json
import socket
import tomllib
from dataclasses import replace
from os.path import commonprefix

import pytest
from click.testing import CliRunner
from doctor.stand_in import StandIn

from turnkeep import Agent
from turnkeep.cli.main import main
from turnkeep.doctor import Checkup
from turnkeep.doctor.subject import MAX_OUTPUT_TOKENS, MAX_REQUESTS
from turnkeep.testing import BankModel, Raw, Script, stream_events, text, thinking

BANK_TESTS = "bank", "bank, interrupted"


@pytest.fixture
def server(scripted_endpoint):
    """Not `endpoint`: the doctor sends a forged signature and an unknown effort on purpose."""
    scripted_endpoint.responder = StandIn()
    return scripted_endpoint


def examine(server, **settings):
    with Checkup(**server.config | {"max_retries": 0} | settings) as checkup:
        return {finding.probe: finding for finding in checkup.run()}, checkup


def verdicts(found, *probes):
    return [found[probe].verdict for probe in probes or found]


def edited(edit):
    stand_in = StandIn()

    def respond(request):
        answer = stand_in(request)
        return edit(answer, request) if isinstance(answer, Script) else answer

    return respond


def pasted(home, checkup):
    home.mkdir(exist_ok=True)
    (home / "config.toml").write_text(checkup.preset)
    [name] = tomllib.loads(checkup.preset)["presets"]
    return Agent(preset=name)


def doctor(server, *flags):
    arguments = "doctor", "--base-url", server.url, "--model", server.model, *flags
    return CliRunner().invoke(main, arguments, catch_exceptions=False)


@pytest.mark.parametrize("model", ["claude-sonnet-5-6", "claude-opus-4-5"])
def test_a_sound_endpoint_passes_every_probe_within_what_was_announced(server, model):
    found, checkup = examine(server, model=model)

    assert set(verdicts(found)) == {"works"}
    assert [each.quirks for each in found.values() if each.quirks] == []
    assert checkup.requests == len(server.requests) <= MAX_REQUESTS
    assert max(body["max_tokens"] for body in server.bodies) <= MAX_OUTPUT_TOKENS
    assert sum(len(request.data) > 4000 for request in server.requests) == 2


def test_the_number_of_requests_is_a_limit_and_not_a_hope(server, monkeypatch):
    monkeypatch.setattr("turnkeep.doctor.subject.MAX_REQUESTS", 5)

    examine(server)

    assert len(server.requests) == 5


@pytest.mark.parametrize(
    ("keeps", "expected"), [("none", ["lost", "lost"]), ("turn", ["works", "lost"])]
)
def test_thinking_that_the_endpoint_drops_is_lost(server, keeps, expected):
    server.responder = StandIn(BankModel(keeps))

    assert verdicts(examine(server)[0], *BANK_TESTS) == expected


def first_reply(change):
    def edit(script, _):
        last = script.blocks[-1]
        is_draw = isinstance(last, dict) and last.get("name") == "read_bank_line"
        return replace(script, blocks=change(*script.blocks)) if is_draw else script

    return edit


def answer(change):
    def edit(script, _):
        is_answer = str(script.blocks[-1]).startswith("Number")
        return replace(script, blocks=[change(script.blocks[-1])]) if is_answer else script

    return edit


@pytest.mark.parametrize(
    ("edit", "words"),
    [
        (first_reply(lambda thought, call: [thought, "No."]), "called no tool"),
        (first_reply(lambda thought, call: [thought, thought["thinking"], call]), "gave its"),
        (first_reply(lambda thought, call: [thinking("I have one."), call]), "showed no number"),
        (answer(lambda words: "Number: 000000."), "did not give its number"),
        (answer(lambda words: words.partition("Line")[0]), "not the line"),
    ],
)
def test_a_model_that_does_not_play_along_is_not_blamed_on_the_endpoint(server, edit, words):
    server.responder = edited(edit)

    found, _ = examine(server)

    assert verdicts(found, *BANK_TESTS) == ["not complied"] * 2
    assert all(words in found[probe].detail for probe in BANK_TESTS)


@pytest.mark.parametrize("usage", [None, {"input_tokens": 10, "output_tokens": 5}])
def test_without_true_token_counts_nobody_is_blamed(server, usage):
    stand_in = StandIn(BankModel("none"))
    server.responder = lambda request: (
        replace(script, usage=usage) if isinstance(script := stand_in(request), Script) else script
    )

    found, _ = examine(server)

    assert verdicts(found, "bank", "caching") == ["unclear", "absent"]


@pytest.mark.parametrize(
    ("model", "verdict"),
    [(StandIn(sees_tools=False), "lost"), (StandIn(calls_tools=False), "not complied")],
)
def test_no_call_is_laid_at_the_right_door(server, model, verdict):
    server.responder = model

    assert examine(server)[0]["tools"].verdict == verdict


@pytest.mark.parametrize("moves_text", [False, True])
def test_text_that_the_endpoint_moves_before_a_result_shows_in_its_cache(server, moves_text):
    prompts = [""]

    def with_a_prefix_cache(script, request):
        contents = [message["content"] for message in request.body["messages"]]
        if moves_text:
            contents = [sorted(each, key=lambda b: b["type"] == "tool_result") for each in contents]
        prompts.append("".join(json.dumps(block) for each in contents for block in each))
        read = len(commonprefix(prompts[-2:])) // 4  # noqa: RUF071
        return replace(script, usage=script.usage | {"cache_read_input_tokens": read})

    server.responder, server.checks = edited(with_a_prefix_cache), False

    found, checkup = examine(server, profile="generic")

    assert ("text_before_result" in found["tools"].quirks) == moves_text
    assert ("results_apart = true" in checkup.preset) == moves_text


def test_an_endpoint_that_checks_nothing_is_not_credited_with_it(server):
    server.checks = False

    found, _ = examine(server)

    assert [*found["signatures"].quirks] == ["signature_unchecked"]
    assert found["effort"].verdict == "unclear"


def test_an_endpoint_that_refuses_its_own_thinking_gets_a_policy(server):
    server.responder = edited(
        lambda script, _: replace(script, blocks=[thinking("Hm", ""), text("Hello")])
    )

    found, checkup = examine(server, profile="generic")

    assert found["signatures"].verdict == "fails"
    assert 'unsigned_thinking = "omit"' in checkup.preset


def test_the_preset_mends_streams_that_lack_message_stop(server, home):
    def unstopped(script, request):
        events = list(stream_events(Script(["Hello"]).message("m")))
        return Raw.events(events[:-1]) if request.body.get("stream") else script

    server.responder = edited(unstopped)

    found, checkup = examine(server)

    assert (found["streaming"].verdict, found["tools"].verdict) == ("fails", "works")
    assert pasted(home, checkup).session().send("Hi").text == "Hello"


def test_the_preset_turns_off_streams_that_are_broken(server, home):
    server.responder = edited(
        lambda script, request: (
            replace(script, fault="bad_frame") if request.body.get("stream") else script
        )
    )

    _, checkup = examine(server)

    assert pasted(home, checkup).session().send("Hi").stop_reason == "end_turn"


def test_the_preset_for_an_unknown_endpoint_switches_on_what_was_seen_to_work(server, home):
    _, checkup = examine(server, profile="generic")

    pasted(home, checkup).session().send("Hi", anthropic_reasoning_effort="medium")

    assert server.bodies[-1]["output_config"] == {"effort": "medium"}
    assert "cache_control" in server.bodies[-1]
    assert server.config["api_key"] not in checkup.preset


def test_a_refused_key_ends_it_after_one_request(server):
    server.api_key = "another-fake-key"

    result = doctor(server, "--json", "--set", "api_key=sk-fake-and-wrong")

    report = json.loads(result.stdout)
    assert [each["verdict"] for each in report["findings"][:3]] == ["works", "fails", "skipped"]
    assert (result.exit_code, report["requests"], report["preset"]) == (1, 1, None)
    assert "sk-fake-and-wrong" not in result.output


def test_a_server_that_is_not_running_fails_to_be_reached(server):
    with socket.socket() as unused:
        unused.bind(("127.0.0.1", 0))
        found, _ = examine(server, base_url=f"http://127.0.0.1:{unused.getsockname()[1]}")

    assert verdicts(found) == ["fails"] + ["skipped"] * (len(found) - 1)


def test_the_command_says_what_it_will_spend_then_prints_a_table_and_a_preset(server):
    result = doctor(server, "--profile", "anthropic")

    assert result.exit_code == 0
    assert result.output.startswith(f"This sends up to {MAX_REQUESTS} requests to {server.url}")
    assert "bank, interrupted  works" in result.stdout
    assert "[presets.anthropic]" in result.stdout


def test_saying_no_spends_nothing(server):
    class Keyboard(io.BytesIO):
        def isatty(self):
            return True

    result = CliRunner().invoke(main, ["doctor", "--base-url", server.url], input=Keyboard(b"n\n"))

    assert (result.exit_code, server.requests, server.other_requests) == (1, [], [])


def test_an_endpoint_s_words_cannot_drive_the_terminal(server):
    server.fail(400, "invalid_request_error", "\x1b]0;title\x07")

    assert "\x1b" not in doctor(server).output
