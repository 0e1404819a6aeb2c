"""What the agent did to the workspace's files: showing it, and taking it back."""

import asyncio
from collections.abc import Callable, Sequence
from functools import partial
from typing import TYPE_CHECKING

from turnkeep.app.dialogs import Choice, Page, Picker, among
from turnkeep.app.transcript import diffs
from turnkeep.app.transcript.blocks import Block, Notice
from turnkeep.app.transcript.writer import is_prompt
from turnkeep.app.window import Window
from turnkeep.app.wording import counted

if TYPE_CHECKING:
    from turnkeep.toolsets.snapshots import Restored

_NAMES_SHOWN = 6


async def show_changes(app: Window, *, of_all_turns: bool) -> None:
    from turnkeep.toolsets.snapshots import ALL

    since = ALL if of_all_turns else None
    changes = await asyncio.to_thread(
        app.required_workspace().snapshots.changes, app.session, since
    )

    def blocks() -> list[Block]:
        shown: list[Block] = []
        for change in changes:
            rows = diffs.rows_of(change.diff)
            how = " (new)" if change.before is None else " (deleted)" * (change.after is None)
            heading = diffs.FileHeading(change.path + how, rows)
            heading.has_gap = bool(shown)
            shown += [heading, *diffs.diff_blocks(rows)]
        return shown

    if changes:
        when = "this session changed" if of_all_turns else "/undo would put back"
        heading = f"{counted(len(changes), 'file')} that {when}"
        await app.push_screen_wait(Page(heading, *await asyncio.to_thread(blocks), is_wide=True))
    else:
        app.show(Notice("The agent has changed no file that can be put back."))


async def undo(app: Window) -> None:
    running = [job for job in app.jobs() if job.is_running]
    if restored := await _restore(app, app.required_workspace().snapshots.undo):
        app.show(_undone(restored))
    app.show(*(Notice(f"Stopped job {job.id}.") for job in running if not job.is_running))


async def redo(app: Window) -> None:
    if restored := await _restore(app, app.required_workspace().snapshots.redo):
        app.show(Notice(str(restored)))


async def rewind(app: Window, turn: int) -> list[Block] | None:
    """Drop that turn and the later ones, with an offer to put back the files that they changed.

    It gives what to say of the files, or None if the user thought better of it.
    """
    said: list[Block] = []
    if app.workspace:
        snapshots = app.workspace.snapshots
        since = list(filter(is_prompt, await app.session.amessages()))[turn]["metadata"]["entry"]
        if changes := await asyncio.to_thread(snapshots.changes, app.session, since):
            note = f"Those turns changed {_named([each.path for each in changes])}."
            restores = await _choose(
                app, note, "Put the files back too", "Keep the files as they are"
            )
            if restores is None:
                return None
            if not restores:
                said = [Notice("The files are as those turns left them.")]
            elif restored := await _restore(app, partial(snapshots.undo, since=since)):
                said = [_undone(restored)]
            else:
                return None
    await app.session.arewind(turn)
    return said


async def _restore(app: Window, restore: Callable[..., "Restored"]) -> "Restored | None":
    from turnkeep.toolsets.snapshots import Conflict

    try:
        return await asyncio.to_thread(restore, app.session)
    except Conflict as conflict:
        note = f"Changed since, and not by the agent: {_named(conflict.paths)}."
    keeps = await _choose(app, note, "Keep those, and put back the rest", "Overwrite those too")
    if keeps is None:
        app.show(Notice("No file was changed."))
        return None
    return await asyncio.to_thread(restore, app.session, overwrite=not keeps)


async def _choose(app: Window, note: str, yes: str, no: str) -> bool | None:
    picker = Picker("Files", among([Choice(True, yes), Choice(False, no)]), note=note)
    choice = await app.push_screen_wait(picker)
    return None if choice is None else bool(choice.value)


def _undone(restored: "Restored") -> Notice:
    from turnkeep.toolsets.snapshots import NOT_COVERED

    return Notice(
        str(restored), advice="/redo takes this back. " * bool(restored.paths) + NOT_COVERED
    )


def _named(paths: Sequence[str]) -> str:
    more = len(paths) - _NAMES_SHOWN
    return ", ".join(paths[:_NAMES_SHOWN]) + f" and {more:,} more" * (more > 0)
