"""The Files API. An upload is remembered by its content, for each endpoint and credential."""

import asyncio
import builtins
import hashlib
import mimetypes
import re
import time
import weakref
from datetime import datetime
from pathlib import Path
from typing import Any

import msgspec

from anthropic_plugins.api.resources import Resource, checked_id
from anthropic_plugins.endpoints.profiles import signer_of
from turnkeep.core import disk_cache
from turnkeep.core.attachments import Attachment, RemoteFile
from turnkeep.core.errors import ConfigError, ProtocolError, ProviderError
from turnkeep.core.parts import media_type_of
from turnkeep.core.services import FileInfo, FileService
from turnkeep.util.threads import in_thread

_PATH = "/v1/files"
_MAX_PAGES = 1000
# A file that is about to expire would be gone in the middle of the conversation.
_MIN_SECONDS_LEFT = 3600
_ILLEGAL_IN_NAME = re.compile(r'[<>:"|?*\\/\x00-\x1f]')

_uploading: weakref.WeakValueDictionary[Any, asyncio.Lock] = weakref.WeakValueDictionary()


class _File(msgspec.Struct):
    id: str
    filename: str
    mime_type: str
    size_bytes: int = 0
    created_at: str = ""
    expires_at: datetime | None = None
    downloadable: bool | None = None


class _Page(msgspec.Struct):
    data: list[_File]
    next_page: str | None = None


class Files(Resource, FileService):
    async def upload(self, attachment: Attachment) -> RemoteFile:
        if not (data := attachment.data):
            raise ConfigError("There is nothing to upload: give a path or bytes, and not empty.")
        media_type = _media_type(data, attachment.name)
        digest = await in_thread(lambda: hashlib.sha256(data).hexdigest())
        note = disk_cache.place("files", [self._endpoint.identity, digest, media_type])
        async with _uploading.setdefault((note, asyncio.get_running_loop()), asyncio.Lock()):
            if not (file := await self._uploaded_before(note)):
                name = attachment.name or f"upload{mimetypes.guess_extension(media_type) or ''}"
                part = _ILLEGAL_IN_NAME.sub("_", name)[-255:], data, media_type
                file = await self._json(_File, _PATH, file=part)
                disk_cache.write(note, file.id)
        return RemoteFile(
            file.id, file.mime_type, attachment.name or file.filename, signer_of(self._config)
        )

    async def list(self) -> builtins.list[FileInfo]:
        found: dict[str, FileInfo] = {}
        params: dict[str, Any] = {"limit": 1000}
        for _ in range(_MAX_PAGES):
            page, known = await self._json(_Page, _PATH, params=params), len(found)
            found |= {file.id: _info(file) for file in page.data}
            if not page.next_page or len(found) == known:
                return builtins.list(found.values())
            params["page"] = page.next_page
        raise ProtocolError(f"The list of files goes on past {_MAX_PAGES} pages.")

    async def download(self, file_id: str) -> bytes:
        path = f"{_PATH}/{checked_id(file_id)}/content"

        async def fetch() -> bytes:
            from anthropic_plugins.transport import calls

            return await calls.download(self._endpoint, path, self._timeout)

        return await self._retrying(fetch)

    async def delete(self, file_id: str) -> None:
        await self._json(dict, f"{_PATH}/{checked_id(file_id)}", method="delete")

    async def _uploaded_before(self, note: Path) -> _File | None:
        """The endpoint is asked, since anyone with the key may have deleted the file."""
        if not (file_id := disk_cache.read(note, str)):
            return None
        try:
            file = await self._json(_File, f"{_PATH}/{checked_id(file_id)}")
        except ProviderError as error:
            if error.category != "not_found":
                raise
            return None
        expires = file.expires_at
        return None if expires and expires.timestamp() < time.time() + _MIN_SECONDS_LEFT else file


def _media_type(data: bytes, name: str | None) -> str:
    """The content counts before the name. The API reads text only if it is called plain."""
    if known := media_type_of(data):
        return known
    by_name, compression = mimetypes.guess_type(name or "")
    if by_name and not compression and not by_name.startswith("text/"):
        return by_name
    return "application/octet-stream" if compression or b"\0" in data[:8192] else "text/plain"


def _info(file: _File) -> FileInfo:
    return {
        "id": file.id,
        "name": file.filename,
        "media_type": file.mime_type,
        "size": file.size_bytes,
        "created": file.created_at,
        "expires": file.expires_at.isoformat() if file.expires_at else None,
        "downloadable": bool(file.downloadable),
    }
