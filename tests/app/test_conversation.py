"""Sending, streaming, stopping and failing."""

import asyncio

import psutil
from support import flat, get_weather, results_in

from turnkeep import Tool
from turnkeep.app.transcript.writer import Writer
from turnkeep.core.events import (
    DiscardEvent,
    ReasoningEvent,
    TextEvent,
    ToolCallEvent,
    ToolInputEvent,
    ToolResultEvent,
)
from turnkeep.testing import PromptCache, text, thinking, tool_use

HOSTILE = "\x1b]0;owned\x07\x1b[2J\x9b31m\u202e[bold]x[/] &#x202e;"


def last_prompt(endpoint):
    return flat(endpoint.bodies[-1])[-1][1]["text"]


async def test_reply_is_markdown_with_highlighted_code(chat, endpoint):
    endpoint.reply("A **bold** word\n\n```python\nimport os\n```\n\n- item")

    def colours_of_the_code():
        lines = (user.app.transcript.render_line(y) for y in range(20))
        line = next(line for line in lines if "import os" in line.text)
        return {segment.style.color for segment in line if segment.text.strip()}

    async with chat() as user:
        await user.ask("Hi", "• item")

        assert "A bold word" in user.screen
        assert "```" not in user.screen
        await user.until(lambda: len(colours_of_the_code()) == 2)


async def test_reasoning_and_calls_are_folded_until_a_key_opens_them(
    chat, endpoint, make_agent, streaming
):
    endpoint.reply(thinking("A private thought"), tool_use("get_weather", {"city": "Oslo"}))
    endpoint.reply("Mild.")
    async with chat(make_agent(tools=[get_weather], streaming=streaming)) as user:
        await user.ask("Weather?", "Mild.")
        assert "✓ get_weather  Oslo → 18 °C in Oslo" in user.screen
        assert "A private thought" not in user.screen

        await user.press("ctrl+o")
        await user.sees("A private thought", "city: Oslo")
        await user.press("ctrl+o")
        await user.no_longer_sees("A private thought")

        row = next(y for y, line in enumerate(user.screen.split("\n")) if "Reasoning" in line)
        await user.pilot.click(offset=(5, row))
        await user.sees("A private thought")
        assert "city: Oslo" not in user.screen


async def test_escape_hangs_up_and_keeps_what_was_shown_for_the_next_run_too(chat, endpoint):
    endpoint.reply("Half an answer", fault="stall", at="content_block_stop").reply("Second")
    async with chat() as user:
        await user.send("Go")
        await user.sees("Half an answer")
        await user.press("escape", "escape")

        await user.sees("Half an answer", "Stopped.")
        await user.until(endpoint.requests[0].hung_up.is_set)
        await user.ask("Again", "Second")

    async with chat() as user:
        await user.sees("> Go", "Half an answer", "Stopped.", "Second")


async def test_enter_steers_the_turn_and_tab_queues_a_prompt_for_after_it(
    chat, endpoint, make_agent
):
    release = asyncio.Event()

    async def wait() -> str:
        await release.wait()
        return "done"

    endpoint.reply(tool_use("wait")).reply("First answer").reply("Second answer")
    async with chat(make_agent(tools=[wait])) as user:
        await user.send("One")
        await user.sees("Running")
        await user.send("Be brief")
        await user.type([*"Two", "tab"])
        await user.type("still typing")
        await user.sees("Steering: Be brief", "Queued: Two", "still typing")
        assert len(endpoint.requests) == 1

        release.set()
        await user.sees("First answer", "> Two", "Second answer")
        assert user.app.composer.text == "still typing"
        assert (user.screen.count("Be brief"), "Steering" in user.screen) == (1, False)

    assert "Be brief" in str(endpoint.bodies[1]["messages"][-1])
    async with chat() as user:
        await user.sees("> Be brief")
        await user.send("/rewind")
        await user.sees("2. Two", "1. One")


async def test_escape_gives_back_what_the_model_never_got(chat, endpoint):
    endpoint.reply("Slow", fault="stall").reply("Fresh")
    async with chat() as user:
        await user.send("One")
        await user.sees("Slow")
        await user.send("Steer")
        await user.type([*"Two", "tab"])
        await user.sees("Steering: Steer", "Queued: Two")
        await user.type("Three")
        await user.press("escape")
        await user.app.turns.idle.wait()

        assert user.app.composer.text == "Steer\n\nTwo\n\nThree"
        await user.press("ctrl+c")
        await user.ask("Other", "Fresh")

    assert "Steer" not in str(endpoint.bodies[1])


async def test_cancel_during_the_second_of_three_calls_answers_each_once(
    chat, endpoint, make_agent
):
    began = []

    async def step(number: int) -> str:
        began.append(number)
        if number == 2:
            await asyncio.Event().wait()
        return "finished"

    endpoint.reply(*(tool_use("step", {"number": n}) for n in (1, 2, 3))).reply("Fine")
    async with chat(make_agent(tools=[Tool(step, sequential=True)])) as user:
        await user.send("Go")
        await user.until(lambda: began == [1, 2])
        await user.press("escape")
        await user.sees("Stopped.", "✓ step  1", "- step  2 → stopped", "- step  3 → stopped")
        await user.ask("Never mind", "Fine")

    assert [bool(r.get("is_error")) for r in results_in(endpoint.bodies[1])] == [False, True, True]
    assert last_prompt(endpoint) == "Never mind"
    assert began == [1, 2]


async def test_escape_kills_a_command_with_its_children(chat, folder):
    def is_gone():
        try:
            return psutil.Process(child).status() == psutil.STATUS_ZOMBIE
        except psutil.NoSuchProcess:
            return True

    async with chat() as user:
        await user.send("!sleep 600 & echo $! > pid; wait")
        await user.until(lambda: (folder / "pid").exists() and (folder / "pid").read_text())
        child = int((folder / "pid").read_text())
        await user.press("escape")

        await user.sees("wait  stopped")
        await user.until(is_gone)


async def test_error_is_shown_and_the_prompt_is_not_lost(chat, endpoint, folder):
    (folder / "notes.txt").write_text("Some notes")
    endpoint.fail(401, "authentication_error", "invalid x-api-key").reply("Now it works")
    async with chat() as user:
        await user.send("/attach notes.txt")
        await user.sees("With the next prompt: notes.txt")
        await user.send("A precious prompt")
        await user.sees("invalid x-api-key", "Your prompt is back", "With the next prompt: notes")
        assert user.app.composer.text == "A precious prompt"

        await user.ask("", "Now it works")

    assert endpoint.bodies[1]["messages"] == endpoint.bodies[0]["messages"]


async def test_turn_that_fails_after_a_tool_goes_on_with_retry(chat, endpoint, make_agent):
    endpoint.reply(tool_use("get_weather", {"city": "Oslo"})).fail(403, "permission_error")
    endpoint.reply("Mild.")
    async with chat(make_agent(tools=[get_weather])) as user:
        await user.ask("Weather?", "/retry goes on")
        assert user.app.composer.text == ""
        await user.ask("/retry", "Mild.")


async def test_retries_and_cut_replies_are_visible(chat, endpoint):
    endpoint.fail(529, "overloaded_error", "Overloaded", retry_after="0")
    endpoint.reply("As far as", stop_reason="max_tokens")
    async with chat() as user:
        await user.send("Hi")
        await user.sees("Trying again", "As far as", "cut off")


async def test_empty_reply_does_not_look_like_a_hang(chat, endpoint):
    endpoint.reply()
    async with chat() as user:
        await user.ask("Hi", "nothing more to say")


async def test_server_tool_is_shown_now_and_later_and_never_as_a_failed_call(
    chat, endpoint, session
):
    session.configure(web_search=True)
    search = {"type": "server_tool_use", "id": "srvtoolu_1", "name": "web_search"}
    found = {"type": "web_search_tool_result", "tool_use_id": "srvtoolu_1", "content": []}
    endpoint.reply(search | {"input": {"query": "fjords"}}, found, "Deep.")
    async with chat() as user:
        await user.ask("Hi", "Deep.")
        await user.sees("fjords")
        assert "web_search" not in user.screen
    async with chat() as user:
        await user.sees("✓ web_search  fjords", "Deep.")


async def test_status_row_has_context_tokens_cache_cost_and_speed(chat, endpoint, make_agent):
    usage = {"input_tokens": 1000, "output_tokens": 500, "cache_read_input_tokens": 9000}
    endpoint.reply("Done", usage=usage)
    async with chat(make_agent(context_window=50_000), size=(100, 24)) as user:
        await user.send("Hi")
        await user.sees("21% context", "10.0k in", "500 out", "90% cached", "$0.0", "tok/s")
        await user.send("/usage")
        await user.sees("9,000 cache read", "21% of 50,000 tokens")


async def test_usage_names_the_cause_of_a_cache_miss(chat, endpoint, make_agent):
    endpoint.cache = PromptCache()
    endpoint.reply("One").reply("Two")
    agent = make_agent(system="A long rule. " * 500)
    async with chat(agent, size=(120, 30)) as user:
        await user.ask("Hi", "One")
        user.app.session.configure(model="claude-opus-5-6")
        await user.ask("More", "Two")
        await user.send("/usage")
        await user.until(lambda: user.screen.count("since the model") == 2)


async def test_unknown_usage_is_not_shown_as_zero(chat, endpoint):
    endpoint.reply("Done", usage=None)
    async with chat() as user:
        await user.ask("Hi", "Done")
        await user.send("/usage")
        await user.sees("tokens unknown")
        assert "0 in" not in user.screen


async def test_reply_and_code_block_are_copied_whole(chat, endpoint):
    code = "".join(f"print({number})\n" for number in range(100))
    endpoint.reply(reply := f"Here:\n\n```python\n{code}```\n\nThe end")
    async with chat() as user:
        await user.ask("Hi", "The end")
        for keys, wanted in ((["enter"], reply), (["down", "enter"], code)):
            await user.press("ctrl+y")
            await user.sees("└ python")
            await user.press(*keys)
            await user.until(lambda wanted=wanted: user.app.clipboard == wanted)


async def test_dragging_over_text_copies_it(chat, endpoint):
    endpoint.reply("alpha beta gamma")
    async with chat() as user:
        await user.ask("Hi", "gamma")
        row = next(y for y, line in enumerate(user.screen.split("\n")) if "gamma" in line)
        await user.pilot.mouse_down(offset=(7, row))
        await user.pilot.mouse_up(offset=(10, row))

        assert user.app.clipboard == "beta"


async def test_sources_are_listed_under_the_answer(chat, endpoint):
    citation = {
        "type": "web_search_result_location",
        "url": "https://example.com/oslo",
        "title": "Oslo",
        "cited_text": "mild",
        "encrypted_index": "x",
    }
    endpoint.reply(text("Mild.") | {"citations": [citation]})
    async with chat() as user:
        await user.send("Hi")
        await user.sees("Sources", "Oslo https://example.com/oslo")


async def test_escape_sequences_and_markup_stay_text_everywhere(chat, endpoint, make_agent):
    def echo(words: str) -> str:
        return words

    async def check(*words):
        await user.sees(*words)
        assert not set(user.screen) & set("\x1b\x07\x9b\u202e")

    endpoint.models[0]["display_name"] = HOSTILE
    endpoint.reply(thinking(HOSTILE), tool_use("echo", {"words": HOSTILE}))
    endpoint.reply(f"{HOSTILE}\n\n```{HOSTILE}\n{HOSTILE}\n```\n\n[a](<{HOSTILE}>) End")
    endpoint.fail(403, "permission_error", HOSTILE)
    async with chat(make_agent(tools=[Tool(echo, approval=True)]), size=(120, 60)) as user:
        await user.paste(HOSTILE)
        await check("[bold]x[/]", "▾")
        await user.press("ctrl+o", "enter")
        await check("Use echo?")
        await user.press("1")
        await check("End")
        await user.send(r"!printf '\033[2Jprinted'")
        await check("With the next prompt")
        await user.send("More")
        await check("Your prompt is back")
        for key, heading in (("ctrl+l", "Model"), ("ctrl+r", "Sessions"), ("ctrl+y", "Copy")):
            await user.press(key)
            await check(f"─ {heading}")
            await user.paste(HOSTILE)
            await check(f"─ {heading}")
            await user.press("escape")


async def test_void_reply_leaves_the_screen_and_earlier_rounds_stay(chat):
    async with chat(size=(80, 30)) as user:
        writer = Writer(user.app.transcript.add)
        for event in [
            TextEvent("Checking."),
            ToolCallEvent("1", "look", {}),
            ToolResultEvent("1", "look", {}, "Found", False),
            ReasoningEvent("Unsure"),
            TextEvent("Wrong answer"),
            ToolInputEvent("2", "half_written", "{", lambda _: {}, 1),
            DiscardEvent(),
            TextEvent("Right answer"),
        ]:
            writer.event(event)
        writer.end()

        await user.sees("Checking.", "look", "asked again", "Right answer")
        assert not any(each in user.screen for each in ("Reasoning", "Wrong", "half_written"))


async def test_mentioned_file_from_excel_is_sent_and_the_guess_is_shown(chat, endpoint, folder):
    (folder / "a.csv").write_bytes("José;Zürich".encode("cp1252"))
    endpoint.reply("Read it")

    async with chat() as user:
        await user.ask("See @a.csv now", "Read it")

        assert "a.csv is not Unicode" in user.screen
    assert flat(endpoint.bodies[0])[0][1]["source"]["data"] == "José;Zürich"
