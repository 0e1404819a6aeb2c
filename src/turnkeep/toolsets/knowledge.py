"""What the user and the project have written down for agents: instructions, skills, commands.

All of it is text for the model. None of it grants anything, so none of it needs to be trusted.
"""

import logging
import os
import re
import shlex
from collections import deque
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

from turnkeep.core import paths
from turnkeep.core.errors import ConfigError, suggest
from turnkeep.core.inputs import decode_named
from turnkeep.core.secret_files import holds_secrets
from turnkeep.tools.tool import ToolContext, ToolError
from turnkeep.toolsets import files, texts
from turnkeep.toolsets.git import repository_root
from turnkeep.toolsets.permissions import Permissions

_log = logging.getLogger("turnkeep")
_MAX_CHARACTERS = 200_000
_MAX_FRONT_MATTER = 20_000
_MAX_DESCRIPTION = 1024
_SKILL_NAME = re.compile(r"(?=.{1,64}$)[a-z0-9]+(-[a-z0-9]+)*")
_FRONT_MATTER = re.compile(r"\s*---[ \t]*\n(.*?)^---[ \t]*$\n?", re.DOTALL | re.MULTILINE)
_PLACEHOLDER = re.compile(r"\$ARGUMENTS\b|\$([1-9])(?![\d.,]?\d)")
_LOADED = "keep:"  # State under such a key is repeated after a summary.
_UNUSABLE = (OSError, ValueError, ConfigError, ToolError)


@dataclass(frozen=True)
class Prompt:
    """A skill or a command."""

    name: str
    description: str
    path: Path
    body: str
    is_skill: bool = False
    is_for_model: bool = False

    @property
    def text(self) -> str:
        if not self.is_skill:
            return self.body
        return f"The skill {self.name}, whose files are in {self.path.parent}:\n\n{self.body}"


class Knowledge:
    """With no workspace, it has only the user's own."""

    def __init__(self, workspace: Path | None, permissions: Permissions) -> None:
        self._permissions = permissions
        root = repository_root(workspace) if workspace else None
        upward = (workspace, *workspace.parents) if workspace else ()
        self._project = [each for each in reversed(upward) if root and each.is_relative_to(root)]
        self._own = [Path.home() / ".claude", Path.home() / ".agents", paths.config_file().parent]
        self.warnings: list[str] = []

    def instructions(self) -> dict[Path, str]:
        """The user's own, then each from the repository's root down to the workspace."""
        own = [*filter(None, map(_instructions_in, self._own))][-1:]
        found = {path: self._instructions(path, is_own=True) for path in own}
        for path in filter(None, map(_instructions_in, self._project)):
            found[path] = self._instructions(path)
        return {path: text for path, text in found.items() if text}

    def nested_instructions(self, file: Path) -> dict[Path, str]:
        """Those of the folders between the workspace and a file in it."""
        between = [each for each in reversed(file.parents) if self._project[-1] in each.parents]
        found = filter(None, map(_instructions_in, between))
        return {path: text for path in found if (text := self._instructions(path))}

    @cached_property
    def skills(self) -> dict[str, Prompt]:
        return self._prompts("skills", "*/SKILL.md")

    @cached_property
    def commands(self) -> dict[str, Prompt]:
        return dict(sorted((self.skills | self._prompts("commands", "**/*.md")).items()))

    def expand(self, text: str) -> str:
        """`/name words` as the prompt that it stands for. Any other text is left as it is."""
        typed = re.fullmatch(r"/(?:skill:)?(\S+)\s*(.*)", text.strip(), re.DOTALL)
        if not typed or not (command := self.commands.get(typed[1])):
            return text
        arguments, words = typed[2], typed[2].split()
        with suppress(ValueError):
            words = shlex.split(arguments)

        def fill(found: re.Match[str]) -> str:
            if not found[1]:
                return arguments
            is_given = int(found[1]) <= len(words) and not command.is_skill
            return words[int(found[1]) - 1] if is_given else found[0]

        filled = _PLACEHOLDER.sub(fill, command.text)
        return filled if filled != command.text else f"{filled}\n\n{arguments}".strip()

    def skill_folder_of(self, path: Path) -> Path | None:
        """A skill's other files can be read unasked, wherever it is installed."""
        for skill in self.skills.values():
            folder = skill.path.parent.resolve()
            is_own = skill.path.parents[2] in self._own
            if path.is_relative_to(folder) and (is_own or folder.parent.name == "skills"):
                return folder
        return None

    def _prompts(self, kind: str, glob: str) -> dict[str, Prompt]:
        """Of two with one name, the nearer to the workspace wins."""
        found = {}
        for path, folder, is_own in self._places(kind, glob):
            try:
                fields, body = _split(self._read(path, is_own=is_own))
                is_skill = kind == "skills"
                prompt = (
                    _skill(path, fields, body) if is_skill else _command(path, folder, fields, body)
                )
                found[prompt.name] = prompt
            except _UNUSABLE as error:
                self._skip(path, error)
        return dict(sorted(found.items()))

    def _places(self, kind: str, glob: str) -> Iterator[tuple[Path, Path, bool]]:
        shared = [folder / name for folder in self._project for name in (".claude", ".agents")]
        for place in dict.fromkeys([*self._own[:2], *shared]):
            with suppress(OSError):
                for path in sorted((place / kind).glob(glob)):
                    yield path, place / kind, place in self._own

    def _instructions(self, path: Path, *, is_own: bool = False) -> str:
        try:
            return self._read(path, is_own=is_own).strip()
        except _UNUSABLE as error:
            is_main = path.parent in self._project[-1:] and path.name.casefold() == "agents.md"
            if is_main and not isinstance(error, ToolError):
                advice = f"Make it an ordinary text file in {path.parent}, or remove it."
                raise ConfigError(f"Cannot use {path.name}: {_cause(error)}. {advice}") from None
            self._skip(path, error)
            return ""

    def _read(self, path: Path, *, is_own: bool) -> str:
        if not is_own:
            if not Path(os.path.realpath(path)).is_relative_to(self._project[0]):
                raise ValueError("it leads outside the workspace")
            if holds_secrets(path):
                raise ValueError("it leads to a file that may hold secrets")
            self._permissions.check_path("read", path, self._project[-1])
        text = texts.plain(decode_named(files.read_bytes(Path(os.path.realpath(path))), path).text)
        if len(text) > _MAX_CHARACTERS:
            raise ValueError(f"it is over {_MAX_CHARACTERS:,} characters")
        return text

    def _skip(self, path: Path, error: Exception) -> None:
        if (warning := f"Skipped {path}: {_cause(error)}.") not in self.warnings:
            self.warnings.append(warning)
            _log.warning("%s", warning)


class Loaded:
    """Gives the model skills and nested instructions as it needs them, and keeps them in view."""

    def __init__(self, knowledge: Knowledge, folder: Path) -> None:
        self.knowledge, self._folder = knowledge, folder
        self.offered = {name: each for name, each in knowledge.skills.items() if each.is_for_model}
        self._told: deque[tuple[str, Path]] = deque(maxlen=100)
        """The calls of one reply run side by side, and do not see each other's state."""

    def skill(self, context: ToolContext[Any], name: str) -> str:
        """Load the instructions of one of the skills that the system prompt lists."""
        if not (skill := self.offered.get(name)):
            raise ToolError(f"There is no skill {name!r}. {suggest(name, self.offered)}")
        context.state[f"{_LOADED}skill:{name}"] = context.redact(skill.text)
        return skill.text

    def touch(self, context: ToolContext[Any], file: Path) -> None:
        for path, said in self.knowledge.nested_instructions(file).items():
            name = path.relative_to(self._folder).as_posix()
            text = context.redact(f"For the files in its folder, {name} says:\n\n{said}")
            is_new = context.state.get(key := f"{_LOADED}{name}") != text
            if is_new and (context.turn_id, path) not in self._told:
                self._told.append((context.turn_id, path))
                context.state[key] = text
                context.tell(text)
                context.emit({"instructions": name})


def _cause(error: Exception) -> str:
    said = getattr(error, "strerror", None) or str(error)
    return re.sub(r"^Cannot read .*?: ", "", said).partition(". Do not")[0].rstrip(".")


def _instructions_in(folder: Path) -> Path | None:
    with suppress(OSError):
        names = sorted(os.listdir(folder))  # noqa: PTH208
        for wanted in ("agents.md", "claude.md"):
            if found := [name for name in names if name.casefold() == wanted]:
                return folder / found[0]
    return None


def _split(text: str) -> tuple[dict[str, Any], str]:
    if not (found := _FRONT_MATTER.match(text[:_MAX_FRONT_MATTER])):
        return {}, text.strip()
    import yaml

    try:
        # Hints such as `[file] [line]` are common, and are not YAML.
        fields = yaml.load(re.sub(r"(?m)^argument-hint:.*", "", found[1]), yaml.BaseLoader) or {}
    except (yaml.YAMLError, RecursionError):
        fields = None
    if not isinstance(fields, dict):
        raise ValueError(
            "its front matter is not valid YAML. Put quotes around a value with a colon"
        )
    return fields, text[found.end() :].strip()


def _skill(path: Path, fields: dict[str, Any], body: str) -> Prompt:
    name, description = fields.get("name", path.parent.name), fields.get("description")
    if not (isinstance(description, str) and 0 < len(description.strip()) <= _MAX_DESCRIPTION):
        raise ValueError(
            f"its front matter needs a description of up to {_MAX_DESCRIPTION} characters"
        )
    if not (isinstance(name, str) and _SKILL_NAME.fullmatch(name)):
        raise ValueError("its name must be up to 64 lower-case letters, digits and hyphens")
    is_for_model = fields.get("disable-model-invocation") not in ("true", "True", "yes")
    return Prompt(name, " ".join(description.split()), path, body, True, is_for_model)


def _command(path: Path, folder: Path, fields: dict[str, Any], body: str) -> Prompt:
    if not body:
        raise ValueError("it is empty")
    name = "-".join(":".join(path.relative_to(folder).with_suffix("").parts).split())
    description = given if isinstance(given := fields.get("description"), str) else ""
    return Prompt(name, " ".join((description or body.partition("\n")[0]).split()), path, body)
