from support import get_weather

from turnkeep.testing import Raw, Script, stream_events, tool_use


def test_counts_repeated_in_message_delta_are_counted_once(endpoint, session):
    usage = {"input_tokens": 7, "cache_read_input_tokens": 900, "output_tokens": 40}
    events = list(stream_events(Script(["Hi"], usage=usage).message("m")))
    events[-2]["usage"] = usage | {"input_tokens": None}
    endpoint.play(Raw.events(events))

    usage = session.send("Hi").usage

    assert (usage.input_tokens, usage.cache_read_tokens, usage.output_tokens) == (7, 900, 40)


def test_cache_writes_of_each_lifetime_are_kept_apart(endpoint, make_session, streaming):
    split = {"ephemeral_5m_input_tokens": 600, "ephemeral_1h_input_tokens": 400}
    endpoint.reply(
        "Hi",
        usage={"input_tokens": 1, "cache_creation_input_tokens": 1000, "cache_creation": split},
    )

    usage = make_session(streaming=streaming).send("Hi").usage

    assert (usage.cache_write_tokens, usage.cache_write_5m_tokens, usage.cache_write_1h_tokens) == (
        1000,
        600,
        400,
    )
    assert "1,000 cache write · 600 for 5m · 400 for 1h" in str(usage)


def test_missing_usage_is_unknown_and_not_zero(endpoint, make_session, streaming):
    endpoint.reply("Hi", usage=None)

    usage = make_session(streaming=streaming).send("Hi").usage

    assert (usage.input_tokens, usage.output_tokens, usage.tokens_per_second) == (None, None, None)
    assert str(usage).startswith("tokens unknown")


def test_totals_cover_the_turn_and_the_session_across_processes(endpoint, make_session):
    endpoint.reply(tool_use("get_weather", {"city": "Lima"})).reply("One").reply("Two")

    first = make_session(tools=[get_weather]).send("Hi")
    session = make_session(tools=[get_weather])
    second = session.send("Again")

    assert [u.output_tokens for u in (first.usage, second.usage, session.usage)] == [10, 5, 15]
    assert first.usage.tokens_per_second == 10 / first.usage.seconds
    assert second.messages[-1]["metadata"]["usage_line"].startswith("10 in · 5 out")
