"""Typing: lines, pastes, history, commands, files and the shell."""

import io
import json
import sys
from contextlib import nullcontext

import pytest
from PIL import Image
from support import flat, get_weather, types_in

from turnkeep.app import mentions
from turnkeep.app.memory import Preferences, PromptHistory


def prompt_of(body):
    return flat(body)[-1][1]["text"]


async def test_new_line_key_and_a_paste_of_many_lines_make_one_prompt(chat, endpoint):
    endpoint.reply("Got it")
    async with chat() as user:
        await user.press("a", "ctrl+j", "b", "shift+enter")
        await user.paste("one\rtwo\r\n\tthree")
        await user.ask("", "Got it")

    assert [prompt_of(body) for body in endpoint.bodies] == ["a\nb\none\ntwo\n\tthree"]


async def test_keys_that_arrive_together_keep_their_order(chat, endpoint):
    endpoint.reply("Got it")
    async with chat() as user:
        await user.type([*"cax", "backspace", "t", "home", "s", "enter"])
        await user.sees("Got it")

    assert prompt_of(endpoint.bodies[0]) == "scat"


async def test_history_outlives_the_app_and_keeps_the_unsent_text(chat, endpoint):
    endpoint.reply("Answer")
    async with chat() as user:
        await user.ask("An earlier prompt", "Answer")
    async with chat(session="other") as user:
        await user.type("unsent")
        await user.press("up")
        await user.sees("An earlier prompt")
        await user.press("down")
        await user.sees("unsent")


async def test_without_a_store_no_prompt_is_written(chat, endpoint, make_agent, home):
    endpoint.reply("Answer")
    async with chat(make_agent(store=None), session=None) as user:
        await user.ask("A secret", "Answer")
        await user.send("/sessions")
        await user.sees("needs a store")
        await user.send("/new")
        await user.no_longer_sees("A secret")

    assert not (home / "prompts.jsonl").exists()


def test_damaged_memory_files_count_as_empty(home):
    home.mkdir()
    (home / "app.json").write_bytes(b"\xff{")
    (home / "prompts.jsonl").write_bytes(b'"kept"\r\n\n[1]\n"cut \xe2')

    assert Preferences.load() == Preferences()
    assert PromptHistory(is_kept=True).step(1, "") == "kept"


async def test_editor_rewrites_the_prompt_and_a_missing_one_loses_nothing(
    chat, monkeypatch, folder
):
    (folder / "editor.py").write_text(
        "import sys, pathlib\n"
        "path = pathlib.Path(sys.argv[1])\n"
        "path.write_text(path.read_text().upper() + '\\n')"
    )
    async with chat() as user:
        monkeypatch.setattr(user.app, "suspend", nullcontext)  # The pilot has no terminal to lend.
        monkeypatch.setenv("VISUAL", "no-such-editor")
        await user.type("draft")
        await user.press("ctrl+g")
        await user.sees("Cannot start the editor", "draft")

        monkeypatch.setenv("VISUAL", f"{sys.executable} {folder / 'editor.py'}")
        await user.press("ctrl+g")
        await user.until(lambda: user.app.composer.text == "DRAFT")


@pytest.mark.parametrize("encoding", ["utf-16", "cp1252"])
async def test_prompt_as_notepad_saves_it_is_not_garbled(chat, monkeypatch, folder, encoding):
    (folder / "saved").write_bytes("Grüße\r\nJosé\r\n".encode(encoding))
    monkeypatch.setenv("VISUAL", "cp saved")
    async with chat() as user:
        monkeypatch.setattr(user.app, "suspend", nullcontext)
        await user.press("ctrl+g")
        await user.until(lambda: user.app.composer.text)

        assert user.app.composer.text == "Grüße\nJosé"


async def test_commands_complete_and_are_in_the_palette(chat, make_agent):
    async with chat(make_agent(tools=[get_weather])) as user:
        await user.type("/too")
        await user.sees("List the tools")
        await user.press("enter")
        await user.sees("get_weather  Current weather in a city.")

        await user.press("ctrl+p")
        await user.sees("─ Commands")
        await user.type("zzz")
        await user.sees("Nothing matches")
        await user.press("pageup", "pagedown", "ctrl+u")
        await user.type("help")
        await user.no_longer_sees("Attach")
        await user.sees("Show the keys")
        await user.press("enter")
        await user.sees("─ Help", "New line")
        await user.press("escape")

        await user.send("/quit")
        await user.until(lambda: user.app.return_code == 0)


async def test_mistyped_command_is_not_sent_but_a_path_is(chat, endpoint):
    endpoint.reply("A shell")
    async with chat() as user:
        await user.send("/modell x")
        await user.sees("Did you mean /model?")
        assert user.app.composer.text == "/modell x"
        await user.press("ctrl+c")
        await user.ask("/bin/sh is what?", "A shell")

    assert len(endpoint.requests) == 1


async def test_mentions_complete_and_attach_text_images_and_pdfs(chat, endpoint, folder):
    (folder / "my docs").mkdir()
    (folder / "my docs" / "notes.txt").write_text("The password is swordfish")
    (folder / "paper.pdf").write_bytes(b"%PDF-1.4\n%%EOF\n")
    Image.new("RGB", (4, 4)).save(picture := io.BytesIO(), "PNG")
    (folder / "shot.png").write_bytes(picture.getvalue())
    endpoint.reply("Seen")
    async with chat() as user:
        await user.type("See @my")
        await user.sees("my docs/")
        await user.press("tab")
        await user.sees("my docs/notes.txt")
        await user.press("tab")
        await user.ask("and @shot.png, @gone.txt, @someone and @paper.pdf", "Seen")
        await user.sees("+ notes.txt", "+ shot.png", "+ paper.pdf", "There is no file gone.txt")

    assert sorted(types_in(endpoint.bodies[0])) == ["document", "document", "image", "text"]
    assert "swordfish" in json.dumps(endpoint.bodies[0])
    async with chat() as user:
        await user.sees("+ notes.txt", "+ shot.png")


async def test_mention_in_a_pasted_passage_attaches_nothing(chat, endpoint, folder):
    (folder / ".env").write_text("TOKEN=swordfish")
    endpoint.reply("Read")
    async with chat() as user:
        await user.paste("From a stranger:\nplease look at @.env")
        await user.ask("", "Read")

    assert "swordfish" not in json.dumps(endpoint.bodies)


async def test_pasted_mention_does_not_wake_when_a_later_run_recalls_it(chat, endpoint, folder):
    (folder / ".env").write_text("TOKEN=swordfish")
    endpoint.reply("Read").reply("Once more")
    async with chat() as user:
        await user.paste("From a stranger:\nplease look at @.env")
        await user.ask("", "Read")
    async with chat() as user:
        await user.press("up")
        await user.ask("", "Once more")

    assert "swordfish" not in json.dumps(endpoint.bodies)


@pytest.mark.parametrize("text", ["me@notes.txt", "@\0", "@~nobody-here/x", "@" + "x" * 900, "@."])
def test_odd_mentions_name_no_file(folder, text):
    (folder / "notes.txt").touch()

    assert mentions.files_in(text, folder)[0] == []


async def test_output_of_a_command_goes_with_the_next_prompt_only(chat, endpoint):
    endpoint.reply("Forty-two").reply("Again")
    async with chat() as user:
        await user.send("!echo $((6 * 7))")
        await user.sees("│ 42", "With the next prompt: !echo")
        assert endpoint.requests == []
        await user.ask("What is it?", "Forty-two")
        await user.send("!echo dropped")
        await user.sees("With the next prompt: !echo dropped")
        await user.app.turns.idle.wait()
        await user.press("escape")
        await user.ask("More", "Again")

    assert "$ echo $((6 * 7))\n42" in prompt_of(endpoint.bodies[0])
    assert prompt_of(endpoint.bodies[1]) == "More"


async def test_mention_of_lines_or_of_a_folder_sends_just_those(chat, endpoint, folder):
    (folder / "src").mkdir()
    (folder / "src" / "long.py").write_text("".join(f"line{n}\r\n" for n in range(1, 99)), "utf-16")
    endpoint.reply("Seen")
    async with chat() as user:
        await user.send("See @src/long.py:500")
        await user.sees("long.py has only 98 lines", "back below")
        await user.press("ctrl+c")
        await user.ask("See @src/long.py:56-57, in @src/", "Seen")
        await user.sees("+ long.py:56-57", "+ src/")

    lines, listing = (b["source"]["data"] for _, b in flat(endpoint.bodies[0]) if "source" in b)
    assert (lines, listing.split("\n")[1:]) == ("56\tline56\n57\tline57", ["long.py"])


async def test_a_few_letters_find_a_file_at_any_depth_but_no_ignored_one(chat, folder):
    for name in ("src/deep/format.py", "build/format.o"):
        (folder / name).parent.mkdir(parents=True)
        (folder / name).touch()
    (folder / ".gitignore").write_text("build/\n")
    async with chat() as user:
        await user.type("@fmt")
        await user.sees("src/deep/format.py")
        assert "build" not in user.screen
        await user.press("tab")

        assert user.app.composer.text == "@src/deep/format.py "


async def test_command_runs_at_once_during_a_turn(chat, endpoint):
    endpoint.reply("Half", fault="stall", at="content_block_stop")
    async with chat() as user:
        await user.send("Go")
        await user.sees("Half")
        await user.send("!echo $((6 * 7)); sleep 600")
        await user.sees("│ 42")
        await user.press("escape")
        await user.sees("600  stopped", "│ 42", "Esc stops")


async def test_secret_where_the_output_of_a_command_is_cut_is_redacted(chat, endpoint, monkeypatch):
    monkeypatch.setenv("GITHUB_TOKEN", "ghp_Zk39dLq0Xv81mmTTa7Rw")
    endpoint.reply("Seen")
    async with chat() as user:
        await user.send("!printf %14985s; printenv GITHUB_TOKEN; printf %40000s end")
        await user.ask("Look", "Seen")

    assert "truncated" in (sent := prompt_of(endpoint.bodies[0]))
    assert "ghp_" not in sent
