"""From a file's records to prompts, each with its key, its attachments and its other fields."""

import logging
import os
from collections.abc import Sequence
from difflib import get_close_matches
from functools import cache
from pathlib import Path
from typing import Any, BinaryIO, NamedTuple

from turnkeep.app.file_names import path_or_url
from turnkeep.cli.map_input.records import BadInput, Record, folded, read_records
from turnkeep.cli.map_input.template import Template
from turnkeep.core.errors import ConfigError, suggest
from turnkeep.core.inputs import decode_named
from turnkeep.core.secret_files import SecretFiles, own_paths
from turnkeep.util.jsonio import Json
from turnkeep.util.limits import MIB, read_rest

_MAX_BYTES = 512 * MIB
_MAX_PROMPTS = 1_000_000
_FORM_BY_SUFFIX = {".csv": "csv", ".tsv": "csv", ".json": "jsonl", ".jsonl": "jsonl"}

log = logging.getLogger("turnkeep")


class Prompt(NamedTuple):
    place: str
    key: Any
    id: Any
    input: Json
    """As `agent.map` takes it."""
    fields: Json
    """The user's own, which go back out with the result."""


def read_prompts(
    source: BinaryIO, form: str | None, template: str | None, folders: Sequence[Path]
) -> dict[str | int, Prompt]:
    path = Path(str(getattr(source, "name", "<stdin>")))
    is_named = path.is_file() and not path.is_relative_to("/dev")
    name = path if is_named else "standard input"
    maker = _Maker(template, path.parent if is_named else Path(), folders)
    if (data := read_rest(source, _MAX_BYTES)) is None:
        raise ConfigError(f"{name} is over {_MAX_BYTES // MIB} MiB. Split it into several jobs.")
    text = decode_named(data, name).text
    del data
    prompts: list[Prompt] = []
    try:
        form = form or _FORM_BY_SUFFIX.get(path.suffix.lower())
        for record in read_records(text, form, maker.wanted):
            prompts.append(maker.make(record))
            if len(prompts) > _MAX_PROMPTS:
                raise BadInput(f"it has over {_MAX_PROMPTS:,} prompts. Split it into several jobs.")
        if not prompts:
            raise BadInput("it holds no prompts.")
        for own in {own for prompt in prompts for own in prompt.fields}:
            if get_close_matches(own.lower(), ["attachments"], cutoff=0.85):
                log.warning("%r attaches nothing. For that, name it 'attachments'.", own)
        return _by_key(prompts)
    except BadInput as error:
        raise ConfigError(f"{name}{f', {error.place}' if error.place else ''}: {error}") from None


def _by_key(prompts: list[Prompt]) -> dict[str | int, Prompt]:
    """One with no key gets its place among the prompts, from 1, whatever is blank between."""
    try:
        return _keyed(prompts, use_ids=True)
    except BadInput as error:  # An id is the user's own data, which may repeat.
        keyed = _keyed(prompts, use_ids=False)
        log.warning("The id on %s cannot be a key, so prompts are numbered.", error.place)
        return keyed


def _keyed(prompts: list[Prompt], *, use_ids: bool) -> dict[str | int, Prompt]:
    keyed: dict[str | int, Prompt] = {}
    for number, prompt in enumerate(prompts, 1):
        choices = prompt.key, prompt.id if use_ids else None, number
        key = next(each for each in choices if each not in (None, ""))
        if not isinstance(key, str | int) or isinstance(key, bool):
            raise BadInput("a key is a string or a whole number.", prompt.place)
        if key in keyed:
            raise BadInput(f"the key {key!r:.80} was used before. Give each its own.", prompt.place)
        keyed[key] = prompt
    return keyed


class _Maker:
    def __init__(self, template: str | None, folder: Path, others: Sequence[Path]) -> None:
        self._template = None if template is None else Template(template)
        self.wanted = self._template.names if self._template else ["prompt"]
        self._reserved = ["key", "attachments", *([] if self._template else ["prompt"])]
        self._folder = folder
        self._allowed = [os.path.realpath(each) for each in (folder, *others)]
        self._secret = SecretFiles(own_paths())
        self._folded = cache(folded)

    def make(self, record: Record) -> Prompt:
        names = {self._folded(name): name for name in record.fields}
        # Of `Prompt` and `prompt` in one object, the exact name counts and the other is their own.
        names |= {name: name for name in names if name in record.fields}
        fields = {key: record.fields[name] for key, name in names.items()}
        try:
            attachments = [*map(self._located, _listed(fields.get("attachments")))]
            prompt = self._template.fill(fields) if self._template else fields.get("prompt")
            if not isinstance(prompt, str | None):
                raise ValueError("prompt is a string.")
            if not (prompt or "").strip() and not attachments:
                advice = f"{suggest('prompt', names)[:300]} Name a field in --template."
                raise ValueError(f"it has no prompt. {advice if prompt is None else ''}".strip())
        except ValueError as error:
            raise BadInput(str(error), record.place) from None
        taken = {names.get(each) for each in self._reserved}
        own = {name: value for name, value in record.fields.items() if name not in taken}
        given = {"prompt": prompt or "", "attachments": attachments}
        return Prompt(record.place, fields.get("key"), fields.get("id"), given, own)

    def _located(self, given: Any) -> Path | str:
        """The input may be a stranger's, so it does not choose freely among the user's files."""
        if not isinstance(given, str) or not given.isprintable():
            raise ValueError("an attachment is a path or a URL, as a string.")
        if isinstance(found := path_or_url(given, self._folder), Path):
            real = Path(os.path.realpath(found))
            if not any(map(real.is_relative_to, self._allowed)):
                raise ValueError(
                    f"{given} is outside {self._allowed[0]}. "
                    f"To allow it, add --attach-from {real.parent}"
                )
            if found in self._secret:
                raise ValueError(
                    f"{given} may hold secrets. To send it, copy it under another name."
                )
        return found


def _listed(attachments: Any) -> list[Any]:
    """A table's cell has one on each line."""
    if isinstance(attachments, str):
        return [*filter(None, map(str.strip, attachments.split("\n")))]
    if not isinstance(attachments, list | None):
        raise ValueError("attachments is a list of paths and URLs.")
    return attachments or []
