"""The editor, as one session sees it: where updates go, who decides, and its unsaved files."""

import asyncio
import logging
from collections.abc import Coroutine
from contextlib import suppress
from pathlib import Path
from typing import Any, Literal, TypeVar

import acp
from acp import RequestError, schema

from turnkeep import ToolError
from turnkeep.toolsets import FileChange

T = TypeVar("T")
Choice = Literal["allow_once", "allow_always", "reject_once"]

_log = logging.getLogger("turnkeep.acp")
_FILE_SECONDS = 30
_MARK = "\ufeff"


class Editor:
    def __init__(
        self, client: acp.Client, capabilities: schema.ClientCapabilities, session_id: str
    ) -> None:
        self.session_id, self._client = session_id, client
        self._files = capabilities.fs or schema.FileSystemCapabilities()
        self._has_notices = bool(capabilities.session and capabilities.session.notices)
        self._loop = asyncio.get_running_loop()
        self._last_read: tuple[Path, str] | None = None
        self.changes: dict[Path, FileChange] = {}
        """The latest change of each file, until its call's row has shown it."""

    async def send(self, update: Any) -> None:
        with suppress(ConnectionError):  # The end of its input will close the session.
            await self._client.session_update(session_id=self.session_id, update=update)

    async def say(self, text: str) -> None:
        await self.send(schema.AgentMessageChunk(content=schema.TextContentBlock(text=text)))

    async def think(self, text: str) -> None:
        await self.send(schema.AgentThoughtChunk(content=schema.TextContentBlock(text=text)))

    async def notify(self, text: str) -> None:
        """Never as part of the answer, which a script may be reading."""
        if self._has_notices:
            await self.send(schema.SessionUpdateNotice(severity="info", title=text))
        else:
            await self.think(f"\n\n{text}\n\n")

    async def ask(self, call: schema.ToolCallUpdate, choices: dict[Choice, str]) -> str | None:
        """What the user chose, or None if they cancelled the turn. An editor's error is a no."""
        options = [schema.PermissionOption(option_id=k, name=v, kind=k) for k, v in choices.items()]
        try:
            answer = await self._client.request_permission(
                session_id=self.session_id, tool_call=call, options=options
            )
        except (RequestError, ValueError) as error:
            _log.warning("The editor did not decide on a call, so it is denied: %s", error)
            return "reject_once"
        except ConnectionError:
            return None
        return getattr(answer.outcome, "option_id", None)

    # The workspace's `Buffers`, which it calls in worker threads

    def read(self, path: Path) -> str | None:
        if (text := _as_utf8(path)) is None:
            return None
        if self._files.read_text_file:
            asking = self._client.read_text_file(session_id=self.session_id, path=str(path))
            try:
                with suppress(RequestError):  # It may know only its project's files.
                    text = self._wait(asking).content
            except TimeoutError:
                raise ToolError("The editor did not say what the file holds. Try again.") from None
        self._last_read = path, text
        return text.removeprefix(_MARK)

    def write(self, path: Path, text: str) -> None:
        if _as_utf8(path) is None:
            return
        last, self._last_read = self._last_read, None
        before = last[1] if last and last[0] == path else None
        self.changes[path] = FileChange(str(path), before and before.removeprefix(_MARK), text)
        if self._files.write_text_file:
            # A client that shows a byte-order mark as text would not put it back by itself.
            whole = _MARK + text if before and before.startswith(_MARK) else text
            telling = self._client.write_text_file(
                session_id=self.session_id, path=str(path), content=whole
            )
            try:
                self._wait(telling)
            except (RequestError, OSError) as error:
                _log.warning("%s is saved, but the editor did not take it: %s", path, error)

    def _wait(self, request: Coroutine[Any, Any, T]) -> T:
        waiting = asyncio.wait_for(request, _FILE_SECONDS)
        return asyncio.run_coroutine_threadsafe(waiting, self._loop).result()


def _as_utf8(path: Path) -> str | None:
    """The protocol has no word for an encoding, so a client could garble a file in any other."""
    try:
        return path.read_bytes().decode()
    except UnicodeDecodeError:
        return None
