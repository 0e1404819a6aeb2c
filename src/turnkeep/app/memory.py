"""What the app remembers between runs: prompts, pins, the theme and its own sessions.

None of it is worth an error, so a file that cannot be read or written counts as empty.
"""

import json
import os
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

import msgspec

from turnkeep.core import paths
from turnkeep.util.decoding import decode

_MAX_PROMPTS = _MAX_SESSIONS = 500
_LONGEST_PROMPT = 20_000


class Preferences(msgspec.Struct):
    theme: str | None = None
    pinned: dict[str, bool] = {}
    sessions: list[str] = []
    """The ids of the sessions last used here, as against those of `turnkeep ask`."""

    @classmethod
    def load(cls) -> "Preferences":
        with suppress(OSError, ValueError):
            return msgspec.json.decode(decode(_file("app.json").read_bytes()).text, type=cls)
        return cls()

    @classmethod
    @contextmanager
    def changing(cls) -> Iterator["Preferences"]:
        """As they are now, since the app may be open in other terminals too."""
        yield (preferences := cls.load())
        del preferences.sessions[:-_MAX_SESSIONS]
        _write(_file("app.json"), msgspec.json.encode(preferences), os.O_TRUNC)


class PromptHistory:
    """Walked with `step`, from the text being typed back through earlier prompts."""

    def __init__(self, *, is_kept: bool) -> None:
        self._path = _file("prompts.jsonl") if is_kept else None
        self._prompts = self._load()
        self.of_earlier_runs = frozenset(self._prompts)
        self._back = 0
        self._unsent = ""

    def add(self, prompt: str) -> None:
        self._back = 0
        if self._prompts[-1:] != [prompt]:
            self._prompts.append(prompt)
            if self._path and len(prompt) <= _LONGEST_PROMPT:
                _write(self._path, _lines([prompt]), os.O_APPEND)

    def step(self, back: int, typed: str) -> str | None:
        if not 0 <= self._back + back <= len(self._prompts):
            return None
        if self._back == 0:
            self._unsent = typed
        self._back += back
        return self._prompts[-self._back] if self._back else self._unsent

    def _load(self) -> list[str]:
        prompts, data, encoding = [], b"", "utf_8"
        with suppress(OSError, ValueError):
            data = self._path.read_bytes() if self._path else b""
            text, encoding = decode(data)  # It fails if a crash left NULs; other lines still count.
            data = text.encode()
        for line in data.splitlines():
            with suppress(ValueError):
                prompts.append(msgspec.json.decode(line, type=str))
        # Lines are appended as UTF-8, whatever an editor has made of the file.
        if self._path and (len(prompts) > 2 * _MAX_PROMPTS or encoding != "utf_8"):
            _write(self._path, _lines(prompts[-_MAX_PROMPTS:]), os.O_TRUNC)
        return prompts[-_MAX_PROMPTS:]


def _file(name: str) -> Path:
    return paths.data_folder() / name


def _lines(prompts: list[str]) -> bytes:
    return "".join(json.dumps(prompt) + "\n" for prompt in prompts).encode()


def _write(path: Path, data: bytes, how: int) -> None:
    with suppress(OSError):
        path.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
        with os.fdopen(os.open(path, os.O_WRONLY | os.O_CREAT | how, 0o600), "wb") as file:
            file.write(data)
