"""The slash commands. The completion list, the palette and the help all come from this table."""

import asyncio
import re
from collections.abc import Awaitable, Callable
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, NamedTuple

from turnkeep import ConfigError, Usage
from turnkeep.app import earlier_turns, editor, first_run, undo
from turnkeep.app.chat import Chat
from turnkeep.app.dialogs import Choice, Page, Picker, Question, among
from turnkeep.app.file_names import export_format, path_or_url, short_path
from turnkeep.app.job_screen import JobScreen, state_of
from turnkeep.app.memory import Preferences
from turnkeep.app.settings_screen import SettingsScreen
from turnkeep.app.transcript.blocks import Listing, Notice
from turnkeep.app.transcript.syntax import code_blocks
from turnkeep.app.wording import counted
from turnkeep.core.messages import as_text
from turnkeep.core.paths import expanded

if TYPE_CHECKING:
    from turnkeep.toolsets import Mode

Run = Callable[[Chat, str], Awaitable[None]]


class Command(NamedTuple):
    summary: str
    run: Run
    argument: str
    key: str

    @property
    def summary_with_key(self) -> str:
        return f"{self.summary} ({self.key.title()})" if self.key else self.summary


COMMANDS: dict[str, Command] = {}
_KEYS = (
    ("Enter", "Send. During a turn, steer it"),
    ("Ctrl+J", "New line. In many terminals, Shift+Enter too"),
    ("Esc", "Stop the turn, or drop what would go with a prompt"),
    ("↑ ↓", "Earlier prompts"),
    ("PgUp PgDn", "Scroll. So does the wheel, and a drag copies"),
    ("Ctrl+O", "Open or fold reasoning and tool calls. A click opens one"),
    ("Tab", "Complete. During a turn, queue the prompt"),
    ("Shift+Tab", "The next mode: ask, auto or read-only"),
    ("Ctrl+P", "The command palette"),
    ("@FILE", "Attach a file, its lines (@FILE:5-9) or a folder's listing"),
    ("!COMMAND", "Run it, and send its output with the next prompt"),
)
_MODES = {
    "ask": "edits ask first, and so do commands that may write",
    "auto": "edits run unasked, and so do commands, in the sandbox",
    "read-only": "nothing can be changed",
}
_MESSAGES_TO_COPY_FROM = 60


def _command(summary: str, argument: str = "", key: str = "") -> Callable[[Run], Run]:
    def register(run: Run) -> Run:
        COMMANDS[run.__name__.removeprefix("_")] = Command(summary, run, argument, key)
        return run

    return register


async def palette(app: Chat) -> None:
    choices = [Choice(each, name.title(), each.summary_with_key) for name, each in COMMANDS.items()]
    own = app.composer.commands.items()
    choices += [Choice(name, f"/{name}", summary) for name, summary in own if name not in COMMANDS]
    if (choice := await app.push_screen_wait(Picker("Commands", among(choices)))) is None:
        return
    if isinstance(choice.value, Command):
        await choice.value.run(app, "")
    else:
        app.composer.fill(f"{choice.label} {app.composer.text}")


def next_mode(app: Chat) -> "Mode":
    from turnkeep.toolsets import MODES

    return MODES[(MODES.index(app.mode) + 1) % len(MODES)]


def show_loaded(app: Chat) -> None:
    if workspace := app.workspace:
        loaded = [_relative(app, path) for path in workspace.instructions]
        commands = len(workspace.commands.keys() - workspace.skills.keys())
        counts = (len(workspace.skills), "skill"), (commands, "command")
        if loaded := [*loaded, *(counted(*each) for each in counts if each[0])]:
            app.say(f"Loaded {', '.join(loaded)}. /project says more.")
        for warning in workspace.warnings:
            app.say(warning, "warning")


@_command("Show the keys and the commands", key="f1")
async def _help(app: Chat, _: str) -> None:
    rows = [(f"/{name} {each.argument}", each.summary_with_key) for name, each in COMMANDS.items()]
    await app.push_screen_wait(Page("Help", Listing("Keys", _KEYS), Listing("Commands", rows)))


@_command("Start a new session with the same settings", key="ctrl+n")
async def _new(app: Chat, _: str) -> None:
    await app.new_session()


@_command("Choose the model", "[ID]", key="ctrl+l")
async def _model(app: Chat, name: str) -> None:
    if name:
        await app.controls.change("model", name)
        return
    element = await app.controls.find("model")
    if len(app.screen_stack) == 1:  # The wait may have been long enough to ask twice.
        await app.controls.edit(element)


@_command("Change and pin this session's settings", key="ctrl+s")
async def _settings(app: Chat, _: str) -> None:
    await app.push_screen_wait(SettingsScreen())


@_command("Search the sessions, and open one", "[WORDS]", key="ctrl+r")
async def _sessions(app: Chat, query: str) -> None:
    await app.pick_session(query)


@_command("Copy a reply or a code block", key="ctrl+y")
async def _copy(app: Chat, _: str) -> None:
    choices = []
    for message in reversed(await app.session.amessages(last=_MESSAGES_TO_COPY_FROM)):
        if message["role"] == "assistant" and (text := as_text(message["content"])).strip():
            choices.append(Choice(text, "Reply", text[:300]))
            for language, code in await asyncio.to_thread(code_blocks, text):
                choices.append(Choice(code, f"└ {language or 'code'}", code[:300]))
    if not choices:
        raise ConfigError("There is no reply to copy yet.")
    if choice := await app.push_screen_wait(Picker("Copy", among(choices))):
        app.copy_to_clipboard(choice.value)


@_command("Attach a file or a URL to the next prompt", "FILE")
async def _attach(app: Chat, name: str) -> None:
    if not name:
        app.composer.insert(" @" if app.composer.text else "@")
        return
    found = path_or_url(name.removeprefix("@").strip("\"'"), app.folder)
    if isinstance(found, Path) and not found.is_file():
        raise ConfigError(f"There is no file {found}.")
    app.extras.files.append(found)
    app.show_tray()


@_command("Edit an earlier prompt, and go on from there")
async def _edit(app: Chat, _: str) -> None:
    await earlier_turns.edit(app)


@_command("Write the prompt in $EDITOR", key="ctrl+g")
async def _editor(app: Chat, _: str) -> None:
    app.composer.fill(await editor.edit(app, app.composer.text))


@_command("Put back the files that the last turn changed")
async def _undo(app: Chat, _: str) -> None:
    _check_idle(app)
    app.turns.do("/undo", partial(undo.undo, app))


@_command("Take back the last /undo")
async def _redo(app: Chat, _: str) -> None:
    _check_idle(app)
    app.turns.do("/redo", partial(undo.redo, app))


@_command("Show what the last turn changed in files, or all turns", "[all]")
async def _diff(app: Chat, which: str) -> None:
    if which.lower() not in ("", "all"):
        raise ConfigError("Type /diff for the last turn, or /diff all for the whole session.")
    _check_idle(app)
    await undo.show_changes(app, of_all_turns=bool(which))


@_command("List the background jobs, and read or stop one")
async def _jobs(app: Chat, _: str) -> None:
    choices = [Choice(job, f"{job.id}  {job.command}", state_of(job)) for job in app.jobs()]
    if not choices:
        app.show(Notice("No job has been started."))
        return
    choice = await app.push_screen_wait(Picker("Jobs", among(choices)))
    is_stopped = await app.push_screen_wait(JobScreen(choice.value)) if choice else None
    if choice and is_stopped:
        await asyncio.to_thread(choice.value.stop)
        app.show(Notice(f"Stopped job {choice.value.id}."))
        app.show_state()


@_command("Drop the last turns, and put back their files if you wish")
async def _rewind(app: Chat, _: str) -> None:
    await earlier_turns.rewind(app)


@_command("Go on in a copy, from now or from an earlier prompt")
async def _fork(app: Chat, _: str) -> None:
    await earlier_turns.fork(app)


@_command("Go on with a turn that failed or was stopped")
async def _retry(app: Chat, _: str) -> None:
    app.turns.resume()


@_command("Put a summary in place of the older turns", "[WHAT TO KEEP]")
async def _compact(app: Chat, instructions: str) -> None:
    app.turns.compact(instructions)


@_command("Show tokens, cache use and cost")
async def _usage(app: Chat, _: str) -> None:
    total, last, fill = await app.usage()
    rows = [
        (name, str(usage))
        for name, usage in (
            ("Last reply", Usage.from_dict(last.get("usage"))),
            ("Last turn", Usage.from_dict(last.get("turn_usage"))),
            ("Session", total),
        )
    ]
    if fill is not None and (window := last.get("context_window")):
        rows.append(("Context", f"{fill:.0%} of {window:,} tokens"))
    if miss := last.get("cache_miss"):
        rows.append(("Cache", miss))
    app.show(Listing("Usage", rows))


@_command("List the tools")
async def _tools(app: Chat, _: str) -> None:
    rows = [(tool.name, tool.description.partition("\n")[0]) for tool in app.tools]
    if rows:
        app.show(Listing("Tools", rows))
    else:
        app.say("There are no tools. Start turnkeep with --workspace DIR, --tools or --mcp.")


@_command("Show the mode, rules, instructions, skills and commands in force")
async def _project(app: Chat, _: str) -> None:
    rules = [("mode", f"{app.mode}: {_MODES[app.mode]}")]
    rules += [("allow", str(rule)) for rule in app.permissions.allowed]
    rules += [("deny", str(rule)) for rule in app.permissions.denied]
    lists = {"Project": rules}
    if workspace := app.workspace:
        rules.append(("sandbox", await app.sandbox_problem() or "on"))
        own = {
            name: each for name, each in workspace.commands.items() if name not in workspace.skills
        }
        rules += [("instructions", _relative(app, path)) for path in workspace.instructions]
        for title, named in (("Skills", workspace.skills), ("Commands", own)):
            lists[title] = [(f"/{name}", each.description) for name, each in named.items()]
    app.show(*(Listing(title, rows) for title, rows in lists.items() if rows))


@_command("Choose what runs unasked", "[ask|auto|read-only]")
async def _mode(app: Chat, name: str) -> None:
    choices = [Choice(mode, mode, meaning) for mode, meaning in _MODES.items()]
    choice = next((each for each in choices if each.value == name.lower()), None)
    if name and not choice:
        raise ConfigError(f"There is no mode {name}. Choose one of {', '.join(_MODES)}.")
    if choice := choice or await app.push_screen_wait(
        Picker("Mode", among(choices), current=app.mode)
    ):
        app.change_mode(choice.value)


@_command("Switch read-only mode on or off")
async def _readonly(app: Chat, _: str) -> None:
    app.change_mode("ask" if app.mode == "read-only" else "read-only")


@_command("Save the session as .md, .html or .jsonl", "[FILE]")
async def _export(app: Chat, name: str) -> None:
    session_id = app.stored_id()
    name = name.strip("\"'") or f"turnkeep-{re.sub(r'[^A-Za-z0-9_-]', '_', session_id)}.md"
    path = app.folder / expanded(name)
    if (kind := export_format(path)) is None:
        raise ConfigError("End the file's name in .md, .html or .jsonl.")
    text = await app.agent.sessions.aexport(session_id, kind)
    await asyncio.to_thread(_create, path, text)
    app.say(f"Saved {path}.")


@_command("Give the session a title", "[TITLE]")
async def _rename(app: Chat, title: str) -> None:
    question = Question("Title", value=app.session.title or "")
    answer: str | None = title
    if not answer:
        answer = await app.push_screen_wait(question)
    if answer:
        await app.session.arename(answer)
        await app.show_status()


@_command("Choose the colours")
async def _theme(app: Chat, _: str) -> None:
    names = sorted(app.available_themes, key=lambda name: (not name.startswith("turnkeep"), name))
    picker = Picker("Theme", among([Choice(name, name) for name in names]), current=app.theme)
    if choice := await app.push_screen_wait(picker):
        with Preferences.changing() as saved:
            app.theme = saved.theme = choice.value


@_command("Set up a key, a server or the local model")
async def _setup(app: Chat, _: str) -> None:
    await first_run.set_up(app)


@_command("Leave turnkeep", key="ctrl+q")
async def _quit(app: Chat, _: str) -> None:
    app.exit()


def _check_idle(app: Chat) -> None:
    if not app.turns.idle.is_set():
        raise ConfigError("The turn may still change files. Wait for it, or stop it with Esc.")


def _relative(app: Chat, path: Path) -> str:
    is_inside = path.is_relative_to(app.folder)
    return str(path.relative_to(app.folder)) if is_inside else short_path(path)


def _create(path: Path, text: str) -> None:
    try:
        with path.open("x", encoding="utf-8", newline="") as file:
            file.write(text)
    except OSError as error:
        raise ConfigError(f"Cannot write {path}: {error.strerror}. Give another name.") from None
