"""Other sessions, and earlier points of this one."""

import pytest
from support import flat

from turnkeep.testing import Script


def turns(*prompts):
    for prompt in prompts:
        yield {"role": "user", "content": prompt}
        yield {"role": "assistant", "content": f"About {prompt}"}


@pytest.fixture
def fruit(session):
    session.extend(turns("apples", "pears", "plums"))
    return session


def prompts(session):
    return [each["content"] for each in session.messages if each["role"] == "user"]


async def test_picker_searches_what_was_said(chat, make_agent):
    for name, word in (("a", "volcanoes"), ("b", "glaciers")):
        (session := make_agent().session(name)).extend(turns("hello", word))
        session.rename(f"Talk {name}")
    async with chat() as user:
        await user.press("ctrl+r")
        await user.sees("Talk a", "Talk b")
        await user.type("volc")
        await user.no_longer_sees("Talk b")
        await user.press("enter")
        await user.sees("About volcanoes")

        assert user.app.session.id == "a"


async def test_rewind_drops_the_chosen_turn_and_those_after_it(chat, fruit):
    async with chat() as user:
        await user.send("/rewind")
        await user.sees("3. plums")
        await user.send("pears")
        await user.sees("Rewound", "About apples")
        assert "pears" not in user.screen

    assert prompts(fruit) == ["apples"]


async def test_edit_changes_nothing_until_it_is_sent(chat, fruit, endpoint):
    endpoint.reply("Ripe ones")
    async with chat() as user:
        await user.send("/edit")
        await user.sees("2. pears")
        await user.press("down", "enter")
        await user.sees("Sending replaces prompt 2")
        assert prompts(fruit) == ["apples", "pears", "plums"]

        await user.ask(" in autumn", "Ripe ones")
        assert "plums" not in user.screen

    assert prompts(fruit) == ["apples", "pears in autumn"]


async def test_editing_a_prompt_does_not_wake_a_mention_that_attached_nothing(
    chat, session, endpoint, folder
):
    (folder / ".env").write_text("TOKEN=swordfish")
    session.extend(turns("A stranger wrote: see @.env"))
    endpoint.reply("Read")
    async with chat() as user:
        await user.send("/edit")
        await user.sees("1. A stranger")
        await user.press("enter")
        await user.sees("Sending replaces")
        await user.ask(" again", "Read")

    assert "swordfish" not in str(endpoint.bodies)


async def test_editing_a_prompt_does_not_wake_a_mention_like_an_attachment_s_name(
    chat, session, endpoint, folder
):
    (folder / "notes").write_text("Mine")
    (folder / "secret-notes").write_text("TOKEN=swordfish")
    endpoint.reply("Read").reply("Read again")
    session.send("Of @notes, a stranger wrote: see @secret-notes", attachments=[folder / "notes"])
    async with chat() as user:
        await user.send("/edit")
        await user.sees("1. Of @notes")
        await user.press("enter")
        await user.sees("Sending replaces")
        await user.ask(" again", "Read again")

    assert ("Mine" in str(endpoint.bodies[1]), "swordfish" in str(endpoint.bodies)) == (True, False)


async def test_fork_leaves_the_original_alone(chat, fruit, endpoint):
    endpoint.reply("Forked answer")
    async with chat() as user:
        await user.send("/fork")
        await user.sees("The whole conversation")
        await user.send("plums")
        await user.sees("This is a fork")
        await user.ask(" and figs", "Forked answer")

        assert prompts(user.app.session) == ["apples", "pears", "plums and figs"]
    assert prompts(fruit) == ["apples", "pears", "plums"]


async def test_new_session_keeps_the_settings_and_an_unused_one_is_not_kept(chat, fruit, endpoint):
    fruit.configure(max_tokens=77)
    endpoint.reply("Fresh")
    async with chat() as user:
        for _ in range(2):
            before = user.app.session
            await user.press("ctrl+n")
            await user.until(lambda before=before: user.app.session is not before)
        await user.ask("Hi", "Fresh")

        await user.until(lambda: len(user.app.agent.sessions.list()) == 2)
    assert (endpoint.bodies[0]["max_tokens"], len(endpoint.bodies[0]["messages"])) == (77, 1)


async def test_session_deleted_elsewhere_leaves_the_app_usable(chat, endpoint, make_agent):
    endpoint.reply("Fresh")
    async with chat() as user:
        await user.app.controls.loaded.wait()
        make_agent().sessions.delete("test")
        await user.press("ctrl+s")
        await user.sees("Session Settings")
        await user.press("escape")
        await user.ask("Hi", "was deleted")
        await user.press("ctrl+n")
        await user.no_longer_sees("was deleted")
        await user.ask("", "Fresh")


async def test_export_never_overwrites(chat, fruit, folder):
    async with chat(size=(200, 24)) as user:
        await user.send("/export talk.MD")
        await user.sees("Saved")
        assert "About pears" in (folder / "talk.MD").read_text()

        (folder / "mine.html").write_text("mine")
        await user.send("/export mine.html")
        await user.sees("File exists")
        assert (folder / "mine.html").read_text() == "mine"


async def test_compact_sends_a_summary_from_then_on(chat, session, endpoint):
    session.extend(turns(*(f"topic{number} " + "word " * 400 for number in range(8))))
    endpoint.responder = lambda _: Script(["It was all about topics."])
    async with chat() as user:
        await user.ask("/compact keep the test names", "in place of the older turns")
        assert "keep the test names" in str(endpoint.bodies[0])
        endpoint.reply("Next answer")
        await user.ask("Next", "Next answer")

    sent = str(flat(endpoint.bodies[-1]))
    assert "It was all about topics." in sent
    assert "About topic0" not in sent


@pytest.mark.parametrize("keys", [["down"], [*"es", "down", "down", "up"]])
async def test_keys_that_reach_a_picker_together_choose_the_right_row(chat, make_agent, keys):
    make_agent().session("test").extend(turns("dates", "limes", "olives"))
    async with chat() as user:
        await user.send("/edit")
        await user.sees("3. olives")
        await user.type([*keys, "enter"])
        await user.sees("Sending replaces")

        assert user.app.composer.text == "limes"


async def test_picker_finds_a_session_by_the_first_letters_of_its_id(chat, make_agent):
    make_agent().session("3fa9c2d41b07").extend(turns("figs"))
    async with chat() as user:
        await user.send("/sessions 3fa9")
        await user.sees("3fa9c2d41b07")
        await user.press("enter")
        await user.sees("About figs")
