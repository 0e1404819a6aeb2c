"""`session.assets`: the images and documents of a conversation, each named by its content."""

import builtins
import os
from collections.abc import Iterator
from pathlib import Path

from turnkeep.core.converter import Converter
from turnkeep.core.errors import ConfigError
from turnkeep.core.history import Entry, History
from turnkeep.core.messages import Asset
from turnkeep.engine.tasks import TurnTasks
from turnkeep.store.journal import Journal
from turnkeep.util.jsonio import Json


class Assets:
    """`session.assets`: the attachments of prompts and of tool results."""

    def __init__(self, tasks: TurnTasks, journal: Journal, converter: Converter) -> None:
        self._tasks = tasks
        self._journal = journal
        self._converter = converter

    def list(self) -> builtins.list[Json]:
        """Each has `id`, `type`, `name`, `media_type`, `size`, `url` and `removed`."""
        history = self._journal.refresh()
        removals = [each for each in history.amendments if each["type"] == "withhold_media"]
        listed = {}
        for entry, asset in self._all(history):
            is_removed = any(
                entry.id in each.get("entries", ()) and asset["id"] in each.get("assets", ())
                for each in removals
            )
            listed[asset["id"]] = {**asset, "removed": is_removed}
        return [*listed.values()]

    def read(self, asset_id: str) -> bytes:
        """Its bytes. A URL or an upload has none here, which raises ConfigError."""
        entry = self._holders(self._journal.refresh(), asset_id)[0]
        if (data := self._converter.read_asset(entry, asset_id)) is not None:
            return data
        raise ConfigError(
            f"Asset {asset_id} is a URL or an uploaded file, so its bytes are not here."
        )

    def save(self, asset_id: str, path: str | os.PathLike[str]) -> None:
        try:
            Path(path).write_bytes(self.read(asset_id))
        except OSError as error:
            raise ConfigError(f"Cannot write {path}: {error.strerror}.") from None

    def remove(self, asset_id: str) -> None:
        """Leave it out of every later request. It stays stored, and a rewind brings it back."""
        self._tasks.join_ending(self._journal.row.key)
        self._remove(asset_id)

    async def alist(self) -> builtins.list[Json]:
        return await self._journal.run(self.list)

    async def aread(self, asset_id: str) -> bytes:
        return await self._journal.run(self.read, asset_id)

    async def asave(self, asset_id: str, path: str | os.PathLike[str]) -> None:
        await self._journal.run(self.save, asset_id, path)

    async def aremove(self, asset_id: str) -> None:
        await self._tasks.outwait(self._journal.row.key)
        await self._journal.run(self._remove, asset_id)

    def _remove(self, asset_id: str) -> None:
        with self._journal.claimed() as history:
            removal = {
                "type": "withhold_media",
                "notice": "An attachment was removed.",
                "entries": [entry.id for entry in self._holders(history, asset_id)],
                "assets": [asset_id],
                "made_at": history.head,
            }
            self._journal.append([Entry("amendment", meta=removal)])

    def _all(self, history: History) -> Iterator[tuple[Entry, Asset]]:
        for entry in history.entries:
            if entry.kind in ("prompt", "result"):
                metadata = self._converter.view(entry)["metadata"]
                for asset in metadata.get("attachments", ()):
                    yield entry, asset

    def _holders(self, history: History, asset_id: str) -> builtins.list[Entry]:
        if holders := [entry for entry, asset in self._all(history) if asset["id"] == asset_id]:
            return holders
        raise ConfigError(
            f"This session has no asset {asset_id!r}. session.assets.list() has their ids."
        )
