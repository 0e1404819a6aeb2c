"""Going back to an earlier prompt: to drop it, to edit it, or to fork there."""

from turnkeep import ConfigError, Message
from turnkeep.app import mentions, undo
from turnkeep.app.chat import Chat
from turnkeep.app.dialogs import Choice, Picker, among
from turnkeep.app.transcript.writer import attachment_names, is_prompt
from turnkeep.core.messages import as_text


async def rewind(app: Chat) -> None:
    if choice := await _pick_turn(app, "Rewind to before which prompt?"):
        await app.turns.halt()
        if (said := await undo.rewind(app, choice.value[0])) is None:
            return
        app.extras.replaces = None
        app.show_tray()
        await app.backlog.show()
        app.say("Rewound. `turnkeep sessions show --all` still has the rest.")
        app.show(*said)


async def edit(app: Chat) -> None:
    """Nothing changes until the edited prompt is sent."""
    if choice := await _pick_turn(app, "Edit which prompt?"):
        await app.turns.halt()
        app.extras.replaces, message = choice.value
        _take_up(app, message)
        app.show_tray()


async def fork(app: Chat) -> None:
    whole = Choice((None, None), "The whole conversation")
    if choice := await _pick_turn(app, "Fork before which prompt?", whole):
        await app.turns.halt()
        turn, message = choice.value
        fork = await app.session.afork(turn)
        await fork.arename(f"{fork.title or 'Untitled'} (fork)")
        await app.open_session(fork)
        if message:
            _take_up(app, message)
        app.say("This is a fork. The original is unchanged.")


def _take_up(app: Chat, prompt: Message) -> None:
    """Put it in the composer. Only a mention that attached a file then may do so now."""
    text, names = as_text(prompt["content"]), attachment_names(prompt)
    kept = set()
    for mention in set(mentions.names_in(text)):
        if (found := mentions.resolve(mention, app.folder)) and found.name in names:
            kept.add(found.name)
        else:
            app.composer.inert_mentions.add(mention)
    app.composer.give_back(text)
    if lost := [name for name in names if name not in kept]:
        app.say(f"To keep {', '.join(lost)}, attach again.", "warning")


async def _pick_turn(app: Chat, heading: str, *first: Choice) -> Choice | None:
    prompts = list(filter(is_prompt, await app.session.amessages()))
    if not prompts:
        raise ConfigError("This session has no prompt yet.")
    choices = [
        Choice((turn, message), f"{turn + 1}. {as_text(message['content'])[:1000]}")
        for turn, message in reversed(list(enumerate(prompts)))
    ]
    return await app.push_screen_wait(Picker(heading, among([*first, *choices])))
