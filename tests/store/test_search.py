import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from support import get_weather

from turnkeep import Tool
from turnkeep.testing import tool_use


@pytest.fixture
def found(agent):
    return lambda text, **more: [each["id"] for each in agent.sessions.list(query=text, **more)]


def test_words_are_found_in_any_script_case_and_message(talk, found):
    talk("trip", "Hotels in Zürich, room 70", "Try the Straße_am_See 🎉")
    talk("asia", "我想去東京都旅行", "서울에서 만나요 สวัสดีครับ नमस्ते")

    for text in ("hotel", "ZURICH strasse", "see zür", "70", "🎉", 'room" -(hotels*'):
        assert found(text) == ["trip"], text
    for text in ("東京", "京都旅", "行", "서울", "ครับ", "नमस्ते"):
        assert found(text) == ["asia"], text
    for text in ("7", "hotel 東京", "東都", "hotel OR nothing", "*", "role", "text"):
        assert found(text) == [], text
    assert found(" ") == ["asia", "trip"]


def test_a_turn_is_found_by_its_results_its_answer_and_its_title(endpoint, make_session, found):
    endpoint.reply(tool_use("get_weather", {"city": "Oslo"})).reply("Chilly")
    session = make_session(tools=[get_weather])
    session.send("Weather?")
    session.rename("Former")
    session.rename("Latter")

    assert (found("weather oslo chilly latter"), found("former")) == (["test"], [])


def test_forks_are_found_by_what_they_share_and_by_nothing_else(agent, talk, found):
    origin = talk("origin", "shared", "1", "later", "2")
    origin.fork(1, id="fork").extend([{"role": "user", "content": "own"}])
    for number in range(5):
        origin.fork(1, id=f"idle{number}")

    assert len(found("shared")) == 7
    assert (found("later", limit=1), found("shared own", limit=1)) == (["origin"], ["fork"])
    assert found("later own") == []
    assert found("shared", after="idle0") == ["fork", "origin"]
    agent.sessions.delete("origin", *(f"idle{number}" for number in range(5)))
    assert (found("shared"), found("later")) == (["fork"], [])


def test_what_is_added_after_a_search_is_found_by_the_next(agent, talk, found, query):
    session = talk("s", "early", "?")
    assert found("early") == ["s"]
    talk("s", "late")
    session.fork(id="fork")
    agent.sessions.delete("s")

    assert found("early late") == ["fork"]
    assert query("SELECT count(*) FROM turnkeep_words") == [(3,)]


def test_long_text_and_long_words_are_indexed(talk, found):
    talk("s", " ".join(f"w{number}x" for number in range(100_000)), "é" * 5000)

    assert found("w99999x w0x") == found("é" * 3000) == ["s"]


def test_any_text_is_a_query_that_finds_itself(agent, talk, found):
    @settings(max_examples=40)
    @given(st.text(st.characters() | st.sampled_from("\"'\\:*&|!()^-%?\0\ud83d"), max_size=20))
    def check(text):
        talk("s", f"start {text}")
        assert found(text) in ([], ["s"])
        assert found(f"start {text}") == ["s"]
        agent.sessions.delete("s")

    check()


@pytest.mark.parametrize("words", ["lodz", "tromso", "email", "e-mail", "dont", "don't", "strasse"])
def test_word_is_found_as_people_type_it(agent, talk, words):
    talk("s", "Łódź, Tromsø, Straße: don\u2019t e-mail")
    talk("other", "Nothing")

    assert [each["id"] for each in agent.sessions.list(query=words)] == ["s"]


def test_word_late_in_a_tool_result_is_found(endpoint, make_agent):
    endpoint.reply(tool_use("read")).reply("Ok")
    agent = make_agent(tools=[Tool(lambda: "word " * 10_000 + "needle", name="read")])
    agent.session("s").send("Go")

    assert len(agent.sessions.list(query="needle")) == 1
