"""The work of drawing depends on the screen's size, and not on the conversation's."""

from collections import Counter

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from rich.console import Console
from rich.style import Style

from turnkeep.app.transcript import syntax
from turnkeep.app.transcript.blocks import Prose
from turnkeep.app.transcript.calls import Call
from turnkeep.app.transcript.code import load_lexer
from turnkeep.app.transcript.look import Look
from turnkeep.app.transcript.writer import Writer
from turnkeep.core.events import TextEvent


class Styles(dict):
    def __missing__(self, _):
        return Style()


def look(width=60):
    return Look(width, Styles(), Console(), load_lexer)


def streamed(source, size=7):
    writer = Writer((blocks := []).append)
    for at in range(0, len(source), size):
        writer.event(TextEvent(source[at : at + size]))
    return blocks


def drawn(blocks, width=60):
    return [line.plain.rstrip() for block in blocks for line in block.lines(look(width))]


def numbered(form, count=300):
    return "".join(form.format(number) for number in range(1, count))


EXACT = {
    "paragraphs": numbered("Paragraph *{}* of many.\n\n"),
    "code": "```python\n" + numbered("x = {}\n\n") + "```\n\nAfter",
    "fence in a fence": "````md\n" + numbered("```\n# {}\n```\n") + "````\nAfter",
    "code in a list": "1. Run:\n   ```sh\n" + numbered("   echo {}\n") + "   ```\n2. Done",
    "code in a quote": "> ```\n" + numbered("> line {}\n") + "> ```\n\nAfter",
    "tight list": numbered("{0}. item {0}\n   - under\n"),
    "loose list": numbered("- item {}\n\n"),
    "line ends": numbered("# Title {}\r\n\r\ntext\r\n\r\n"),
}
ENDLESS = {
    "paragraph": numbered("word{} ", 5000),
    "one word": "x" * 30_000,
    "one line of code": "```\n" + "x" * 30_000,
    "open string": '```python\n"""\n' + numbered("line {}\n", 3000),
    "table": "| a | b |\n|---|---|\n" + numbered("| row | {} |\n", 2000),
    "quote": numbered("> line {}\n", 3000),
    "blank lines": "\n" * 20_000,
    "nesting": "> " * 10_000,
}


@pytest.mark.parametrize("name", EXACT)
def test_reply_cut_into_pieces_looks_like_the_whole(name):
    blocks = streamed(EXACT[name])

    assert len(blocks) > 2
    assert drawn(blocks) == drawn([Prose(EXACT[name])])


@pytest.mark.parametrize("name", ENDLESS)
def test_no_piece_grows_with_the_reply_and_no_text_is_lost(name):
    blocks = streamed(ENDLESS[name], size=100)

    assert max(len(block.source) for block in blocks) < 2 * syntax.LONGEST_PIECE
    shown = Counter("".join(drawn(blocks)))
    assert all(shown[letter] == ENDLESS[name].count(letter) for letter in "wx123")


FRAGMENTS = ["```", "\n", "\n\n", "- ", "1. ", "> ", "|", "|-|-|\n", "    ", "# ", "\t", "界", "**"]


@settings(max_examples=40)
@given(st.lists(st.sampled_from([*FRAGMENTS, "a b ", "\x1b"]), max_size=25), st.integers(8, 60))
def test_any_text_can_be_drawn(fragments, width):
    lines = drawn(streamed("".join(fragments) * 80, size=50), width)

    assert not set("".join(lines)) & set("\x1b\n\t")


def test_inline_marks_nest_and_tables_fit():
    source = "*a **b** `c`* ~~d~~ ![e](f.png) <https://g.example>\n\n|h|i|\n|-|-:|\n|**j**|10|"

    assert drawn([Prose(source)])[1:] == [
        "a b c d e (f.png) https://g.example",
        "",
        "h   i",
        "─  ──",
        "j  10",
    ]


def test_html_and_link_addresses_stay_in_sight():
    source = "<b>x</b> [bank](https://example.com)\n\n[1]: https://example.org"

    assert drawn([Prose(source)])[1::2] == [
        "<b>x</b> bank (https://example.com)",
        "[1]: https://example.org",
    ]


@pytest.fixture
def draws(monkeypatch):
    sources, draw = [], Prose.draw
    monkeypatch.setattr(Prose, "draw", lambda s, look: sources.append(s.source) or draw(s, look))
    return sources


async def test_long_session_draws_only_its_end_and_not_again_for_keys_or_deltas(
    chat, session, endpoint, draws
):
    roles = ("user", "assistant")
    session.extend({"role": roles[n % 2], "content": f"message {n}."} for n in range(2000))
    endpoint.reply("A new reply " * 20, delta_delay=0.005, fault="stall")
    async with chat() as user:
        await user.sees("message 1999.")
        assert len(set(draws)) < 12
        draws.clear()

        await user.send("More")
        await user.sees("A new reply")
        await user.type("typing meanwhile")
        await user.sees("typing meanwhile")
        assert not [source for source in draws if source.startswith("message")]


async def test_scrolling_up_reaches_every_older_message_once(chat, session):
    roles = ("user", "assistant")
    session.extend({"role": roles[n % 2], "content": f"message {n}."} for n in range(150))
    async with chat(size=(80, 50)) as user:
        await user.sees("message 149.")
        while "message 0." not in user.screen:
            await user.press("pageup")

        said = [line for line in drawn(user.app.transcript.blocks) if line]
        assert said == [f"{'> ' * (1 - n % 2)}message {n}." for n in range(150)]


def test_huge_tool_result_shows_both_ends():
    call = Call("shell")
    call.opened = True
    call.finish(numbered("line {}\n", 100_001))

    lines = drawn([call])

    assert (lines[2], lines[-1]) == ("  │ line 1", "  │ line 100000")
    assert len(lines) < 400


async def test_code_streaming_into_a_small_terminal_survives_a_resize(chat, endpoint):
    code = "```python\n" + numbered("value_{} = 1\n", 201) + "```"
    endpoint.reply(code, delta_delay=0.01, fault="stall", at="content_block_stop")

    def shown():
        return [int(word[6:]) for word in user.screen.split() if word[6:].isdigit()]

    async with chat(size=(80, 15)) as user:
        await user.send("Go")
        await user.until(lambda: max(shown(), default=0) > 60)
        before = min(shown()[:-1])
        await user.pilot.resize_terminal(50, 15)
        await user.type("still usable")
        await user.sees("still usable")
        assert min(shown()[:-1]) >= before
        await user.sees("value_200 = 1")


async def test_reader_who_scrolled_up_is_left_in_place(chat, endpoint):
    endpoint.reply(numbered("Line {}.\n\n", 150), delta_delay=0.01)
    async with chat() as user:
        await user.send("Go")
        await user.sees("Line 30.")
        await user.press("pageup")
        await user.sees("more below")
        top = user.screen.split("\n")[:10]
        await user.app.turns.idle.wait()
        await user.pilot.pause(0.1)
        assert user.screen.split("\n")[:10] == top

        await user.press("escape")
        await user.sees("Line 149.")


@pytest.mark.parametrize(
    "code", ["handlers[0](event)", "rows[i][j](a.b)", "[f, g](x)", "__init__.py", "2*x*y + a**b**c"]
)
def test_code_outside_backticks_is_shown_as_written(code):
    assert drawn([Prose(f"Call {code} **now**")]) == ["", f"Call {code} now"]
