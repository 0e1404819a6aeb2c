"""Modes, and the rules that allow or deny calls. None of it is stored with a session."""

import copy
import os
import re
import shlex
from collections.abc import Awaitable, Callable, Iterable
from dataclasses import dataclass
from fnmatch import fnmatchcase
from functools import cached_property, partial
from pathlib import Path
from typing import TYPE_CHECKING, Any, Literal, Self, get_args, overload

from turnkeep.core import config_file, paths
from turnkeep.core.errors import ConfigError, suggest
from turnkeep.core.inputs import decode_named, read_named_file
from turnkeep.core.messages import ToolCall
from turnkeep.tools.tool import Tool, Toolbox, ToolContext, ToolError, Toolset
from turnkeep.toolsets import bash
from turnkeep.util.limits import MIB

if TYPE_CHECKING:
    from pathspec import GitIgnoreSpec

Mode = Literal["ask", "auto", "read-only"]
READ_ONLY = "Read-only mode is on, so the call did not run. Say what you would change instead."
MODES: tuple[Mode, ...] = get_args(Mode)

# A pattern is about an action, whichever tool takes it.
_ACTIONS = {"shell": "shell", "read": "read", "grep": "read", "edit": "edit", "write": "edit"}
_RULE = re.compile(r"([\w*?.\[\]-]+)(?:\((.+)\))?")
_IN_A_LIST = re.compile(r"[^\s,(]*\(.*?\)(?=[\s,]*$|[\s,]+[\w*?-]+(?:[\s,(]|$))|[^\s,]+")


@dataclass(frozen=True)
class Rule:
    """A tool's name, which may have `*` in it, and perhaps a pattern for its command or path."""

    tool: str
    pattern: str | None = None

    @classmethod
    def parse(cls, text: str) -> "Rule":
        found = _RULE.fullmatch(text.strip())
        rule = cls(found[1], found[2] and found[2].strip()) if found else cls("", "")
        try:
            if rule.pattern is None or (rule.pattern and rule._is_sound()):
                return rule
        except (ValueError, re.error):
            pass
        raise ConfigError(
            f"{text!r} is not a rule. Give a tool's name, one command as in shell(git diff *), "
            "or paths as in edit(docs/**) and read(.env)."
        )

    def __str__(self) -> str:
        return self.tool if self.pattern is None else f"{self.tool}({self.pattern})"

    @property
    def action(self) -> str | None:
        return _ACTIONS.get(self.tool) if self.pattern else None

    def names(self, tool: str) -> bool:
        return self.pattern is None and fnmatchcase(tool, self.tool)

    def covers_command(self, words: bash.Words) -> bool:
        # With NUL between words, a space within quotes is no boundary.
        text, glob = "\0".join(words), re.sub(r"[?\[]", r"[\g<0>]", "\0".join(self._words))
        return fnmatchcase(text, glob) or fnmatchcase(text, glob.removesuffix("\0*"))

    def covers_path(self, path: str, folder: str, *, any_case: bool = False) -> bool:
        """Both are absolute, with forward slashes. The name of a folder ends in one."""
        names = [path.removeprefix(folder)] if path.startswith(folder) else []
        names += [path] * (self.pattern or "").startswith(("/", "~"))
        spec = self._folded_spec if any_case else self._spec
        return any(spec.match_file(name.casefold() if any_case else name) for name in names)

    def path_regexes(self, folder: Path) -> list[str]:
        """The same test in any case, for a process that has no rules: on the whole, folded path."""
        starts = [re.escape(_posix(folder).casefold())]
        starts += ["/"] * (self.pattern or "").startswith(("/", "~"))
        regexes = [each.regex.pattern for each in self._folded_spec.patterns if each.regex]
        tails = [each[1:] if each.startswith("^") else f".*{each}" for each in regexes]
        return [f"(?s)^{start}{tail}" for start in starts for tail in tails]

    def _is_sound(self) -> bool:
        if self.action == "shell":
            return not {"&&", "||", "|", ";"} & {*self._words}
        is_outside = (self.pattern or "").startswith("../")
        return bool(self.action and not is_outside and any(p.include for p in self._spec.patterns))

    @cached_property
    def _words(self) -> list[str]:
        return shlex.split(self.pattern or "")

    @cached_property
    def _spec(self) -> "GitIgnoreSpec":
        return _path_spec(self.pattern or "", any_case=False)

    @cached_property
    def _folded_spec(self) -> "GitIgnoreSpec":
        return _path_spec(self.pattern or "", any_case=True)


def _path_spec(pattern: str, *, any_case: bool) -> "GitIgnoreSpec":
    from pathspec import GitIgnoreSpec

    line = re.sub(r"^~(?=/)", lambda _: Path.home().resolve().as_posix(), pattern)
    line = re.sub(r"^\./", "/", line)
    return GitIgnoreSpec.from_lines([line.casefold() if any_case else line], backend="simple")


def parse_rules(texts: str | Iterable[str]) -> list[Rule]:
    """Each text may list several, with commas or spaces between them."""
    texts = [texts] if isinstance(texts, str) else texts
    return [Rule.parse(each) for text in texts for each in _IN_A_LIST.findall(text)]


class Permissions:
    """What runs unasked, and what never runs. A denial beats all else."""

    def __init__(
        self,
        mode: Mode = "ask",
        allow: Iterable[str] = (),
        deny: Iterable[str] = (),
        *,
        sandbox_read: Iterable[str | os.PathLike[str]] = (),
        sandbox_write: Iterable[str | os.PathLike[str]] = (),
    ) -> None:
        self.mode = mode
        self.denied = parse_rules(deny)
        self.sandbox_read, self.sandbox_write = _folders(sandbox_read), _folders(sandbox_write)
        self.saved_in: Path | None = None
        """The file of this project's saved rules."""
        self._lasting, self._passing = parse_rules(allow), list[Rule]()

    @classmethod
    def of_user(
        cls,
        folder: Path | None,
        mode: Mode | None = None,
        allow: Iterable[str] = (),
        deny: Iterable[str] = (),
    ) -> Self:
        """These, with those of config.toml and the rules that were saved for the folder."""
        tables = config_file.parse()
        given = {key: tables[key] for key in config_file.PERMISSION_KEYS if key in tables}
        try:
            for key, value in given.items():
                is_list = isinstance(value, list) and all(isinstance(each, str) for each in value)
                if key != "mode" and not is_list:
                    raise ConfigError(f'{key} takes a list of strings: {key} = ["..."].')
            made = cls(**given)
        except ConfigError as error:
            raise ConfigError(f"{error} (In {paths.config_file()}.)") from None
        made.mode = mode or made.mode
        made._lasting += parse_rules(allow)
        made.denied += parse_rules(deny)
        made.saved_in = folder and paths.project_folder(folder) / "allow.txt"
        made._lasting += made._saved()
        return made

    @property
    def mode(self) -> Mode:
        return self._mode

    @mode.setter
    def mode(self, mode: Mode) -> None:
        if mode not in MODES:
            raise ConfigError(f"There is no mode {mode!r}. {suggest(str(mode), MODES)}")
        self._mode = mode

    @property
    def allowed(self) -> list[Rule]:
        return [*self._lasting, *self._passing]

    def allow(self, *rules: str, save: bool = False) -> None:
        """Until `reset`, or with `save` for good in this project."""
        parsed = [*map(Rule.parse, rules)]
        if save:
            if self.saved_in is None:
                raise ConfigError("Rules are saved for a folder. Use Permissions.of_user(folder).")
            lines = "".join(f"{rule}\n" for rule in dict.fromkeys([*self._saved(), *parsed]))
            try:
                paths.write_private(self.saved_in, lines.encode())
            except OSError as error:
                raise ConfigError(f"Cannot write {self.saved_in}: {error.strerror}.") from None
        (self._lasting if save else self._passing).extend(parsed)

    def reset(self) -> None:
        """Drop the rules that `allow` added without saving."""
        self._passing.clear()

    @overload
    def guard(self, tool: Tool) -> Tool: ...
    @overload
    def guard(self, tool: Toolset) -> Toolset: ...
    def guard(self, tool: Tool | Toolset) -> Tool | Toolset:
        """The same tool, or each of a toolset's, under the rules that name it."""
        if isinstance(tool, Toolset):
            return Toolset(partial(self._guarded, Toolbox(tool)))

        def approval(call: ToolCall, context: ToolContext[Any]) -> bool:
            self.check_tool(tool.name)
            asks = tool.needs_approval(call, context)
            # Only an MCP tool can declare that it asks although it changes nothing.
            if asks and self.mode == "read-only" and not tool.name.startswith("mcp__"):
                raise ToolError(READ_ONLY)
            return asks and not self.allows_tool(tool.name)

        guarded = copy.copy(tool)
        guarded.approval = approval
        return guarded

    async def wrap_tool(
        self,
        call: ToolCall,
        context: ToolContext[Any],
        proceed: Callable[[ToolCall], Awaitable[Any]],
    ) -> Any:
        """So a denial also holds for toolsets, sub-agents, and calls that were approved before."""
        self.check_tool(call.name)
        return await proceed(call)

    def allows_tool(self, name: str) -> bool:
        return any(rule.names(name) for rule in self.allowed)

    def check_tool(self, name: str) -> None:
        _refuse(rule for rule in self.denied if rule.names(name))

    def check_command(self, command: str) -> bool:
        """Raises ToolError if it is denied. False if it could hide something that is."""
        rules = [rule for rule in self.denied if rule.action == "shell"]
        parts = bash.parts(command) if rules else []
        for words in filter(None, parts):
            spellings = words, [bash.program(words), *words[1:]]
            _refuse(rule for rule in rules if any(map(rule.covers_command, spellings)))
        return all(words and not bash.hides_a_command(words) for words in parts)

    def parts_not_allowed(self, command: str) -> list[bash.Words | None]:
        if self.allows_tool("shell"):
            return []
        rules = [rule for rule in self.allowed if rule.action == "shell"]
        parts = bash.parts(command)
        return [w for w in parts if not (w and any(rule.covers_command(w) for rule in rules))]

    def allows_path(self, action: str, path: Path, folder: Path, *, by_name: bool) -> bool:
        """With `by_name`, a pattern with a wildcard or for a whole folder does not count."""
        rules = [rule for rule in self.allowed if rule.action == action]
        if by_name:
            rules = [r for r in rules if (r.pattern or "").rpartition("/")[2] == path.name]
        return any(rule.covers_path(_posix(path), _posix(folder)) for rule in rules)

    def check_path(self, action: str, path: Path, folder: Path) -> None:
        """By the name given and by the real one, in any letter case."""
        names, root = {os.path.normpath(path), os.path.realpath(path)}, _posix(folder)
        for name in map(_posix, map(Path, names)):
            _refuse(r for r in self.denying(action) if r.covers_path(name, root, any_case=True))

    def denying(self, action: str) -> list[Rule]:
        return [rule for rule in self.denied if rule.action == action]

    async def _guarded(self, toolbox: Toolbox, context: ToolContext[Any]) -> list[Tool | str]:
        now = await toolbox.resolve(context, toolbox)
        return [*map(self.guard, now.by_name.values()), *now.instructions]

    def _saved(self) -> list[Rule]:
        if not (self.saved_in and self.saved_in.exists()):
            return []
        text = decode_named(read_named_file(self.saved_in, MIB), self.saved_in).text
        try:
            return [Rule.parse(line) for line in text.splitlines() if line.strip()]
        except ConfigError as error:
            raise ConfigError(f"{error} (In {self.saved_in}.)") from None


def _refuse(rules: Iterable[Rule]) -> None:
    for rule in rules:
        raise ToolError(f"The user's rule {rule} denies this. Do not try it in another way.")


def _posix(path: Path) -> str:
    return path.as_posix().rstrip("/") + "/" * os.path.isdir(path)  # noqa: PTH112


def _folders(names: Iterable[str | os.PathLike[str]]) -> list[Path]:
    found = [*map(paths.expanded, names)]
    for path in found:
        if not path.is_absolute():
            raise ConfigError(f"Name the sandbox's folder {str(path)!r} from / or from ~.")
    return found
