"""The text of the PDFs in a request.

A PDF is read by a child process: a slow one can be stopped there and holds up no stream, and the
gateway never carries the reader's memory. A client sends it again each turn, so the text is kept.
"""

import asyncio
import base64
import hashlib
import io
import subprocess
import sys
import time
from collections.abc import Iterator
from typing import Any

from turnkeep.util.jsonio import Json

_MAX_FILES = 64
_MAX_CHARACTERS = 1_000_000
_MAX_READERS = 2
_READ_SECONDS = 20
_KILL_SECONDS = 60
_UNREADABLE = "[This PDF could not be read: it is damaged, locked or too slow to open.]"
_NO_TEXT = "[This page has no text. It may be a scan.]"


def is_pdf(block: Any) -> bool:
    match block:
        case {"type": "document", "source": {"media_type": "application/pdf", "data": str()}}:
            return True
    return False


class Pdfs:
    def __init__(self) -> None:
        self._texts: dict[bytes, asyncio.Task[str]] = {}
        self._readers = asyncio.Semaphore(_MAX_READERS)

    async def replace_with_text(self, request: Json) -> None:
        """In place. Any beyond the latest `_MAX_FILES` stay, and become notes."""
        for block in list(_documents(request.get("messages")))[-_MAX_FILES:]:
            data = block["source"]["data"].encode()
            digest = hashlib.sha256(data).digest()
            reading = self._texts.pop(digest, None) or asyncio.create_task(self._read(data))
            self._texts[digest] = reading
            if len(self._texts) > _MAX_FILES:
                del self._texts[next(iter(self._texts))]
            block["source"] = {"type": "text", "data": await asyncio.shield(reading)}

    async def _read(self, data: bytes) -> str:
        async with self._readers:
            return await asyncio.to_thread(_read_in_child, data)


def _documents(items: Any) -> Iterator[Json]:
    for item in items if isinstance(items, list) else ():
        if is_pdf(item):
            yield item
        elif isinstance(item, dict):
            yield from _documents(item.get("content"))


def _read_in_child(data: bytes) -> str:
    command = [sys.executable, "-P", "-m", __name__]
    try:
        child = subprocess.run(
            command, input=data, capture_output=True, timeout=_KILL_SECONDS, check=True
        )
    except (subprocess.SubprocessError, OSError):
        return _UNREADABLE
    return child.stdout.decode()


def _pages(data: bytes) -> Iterator[str]:
    from pypdf import PdfReader

    pages, size = PdfReader(io.BytesIO(data)).pages, 0
    for number, page in enumerate(pages, 1):
        text = page.extract_text().strip() or _NO_TEXT
        size += len(text)
        if size > _MAX_CHARACTERS or time.process_time() > _READ_SECONDS:
            yield f"[Pages {number} to {len(pages)} were left out: this PDF is too long.]"
            return
        yield f"[Page {number}]\n{text}"


if __name__ == "__main__":
    _pdf = base64.b64decode(sys.stdin.buffer.read())
    sys.stdout.buffer.write("\n\n".join(_pages(_pdf)).encode(errors="replace"))
