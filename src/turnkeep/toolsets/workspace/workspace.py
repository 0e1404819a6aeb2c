"""A folder, and all that an agent needs to work in it: tools, hooks and system text."""

import os
from collections.abc import Iterable
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any

from turnkeep.core import paths
from turnkeep.core.errors import ConfigError
from turnkeep.core.messages import ToolCall
from turnkeep.tools.tool import Tool, ToolContext, ToolError
from turnkeep.toolsets import files
from turnkeep.toolsets.knowledge import Knowledge, Loaded, Prompt
from turnkeep.toolsets.permissions import Mode, Permissions
from turnkeep.toolsets.sandbox.sandbox import Sandbox
from turnkeep.toolsets.snapshots import Snapshots
from turnkeep.toolsets.workspace.commands import Commands
from turnkeep.toolsets.workspace.file_tools import Buffers, FileTools
from turnkeep.toolsets.workspace.policy import Policy, Question, Review
from turnkeep.util.jsonio import Json
from turnkeep.util.threads import running_loop

if TYPE_CHECKING:
    from turnkeep import Agent

SOURCE = "workspace"
"""The `source` of each system fragment that a workspace gives."""

_CHANGE_NOTHING = ("read", "list", "grep", "job", "skill", "task")
_TASK = (
    "Give a question about the folder to a sub-agent, which can read and search but not write, "
    "and get only its answer. Use it for a wide search; several run at once. It sees nothing of "
    "this conversation, so say all that it needs."
)
_SUB_AGENT = (
    "Another agent gave you this task. Change nothing. Answer briefly, with paths and lines."
)


class Workspace:
    """`equip` an Agent with it. While `read_only`, nothing is changed, and no command runs."""

    def __init__(
        self,
        folder: str | os.PathLike[str],
        read_only: bool = False,
        *,
        mode: Mode = "ask",
        allow: Iterable[str] = (),
        deny: Iterable[str] = (),
        permissions: Permissions | None = None,
        buffers: Buffers | None = None,
    ) -> None:
        """`permissions` takes the place of `mode`, `allow` and `deny`."""
        self.folder = Path(os.path.realpath(paths.expanded(folder)))
        if not os.fspath(folder) or not self.folder.is_dir():
            raise ConfigError(f"The workspace {os.fspath(folder)!r} is not a folder.")
        if permissions and (mode != "ask" or allow or deny):
            raise ConfigError("Give mode, allow and deny to the Permissions, not beside them.")
        self.read_only, self.buffers = read_only, buffers
        self.permissions = permissions or Permissions(mode, allow, deny)
        sandbox = Sandbox(self.folder, self.permissions)
        self._policy = Policy(self.folder, self.permissions, sandbox, lambda: self.read_only)
        self._knowledge = Knowledge(self.folder, self.permissions)
        self._loaded = Loaded(self._knowledge, self.folder)
        self._commands = Commands(self._policy)
        self._files = FileTools(
            self._policy, self._loaded, self._commands.saved_outputs, lambda: self.buffers
        )
        self.jobs = self._commands.jobs
        self.snapshots = Snapshots(self.folder, self.jobs, self._reach)
        self.hooks: list[Any] = [self.permissions, self.snapshots]
        # The same in every mode, so that switching it keeps the prompt cache.
        tool = partial(Tool, approval=self._needs_approval)
        self.tools = [
            tool(self._files.read),
            tool(self._files.list),
            tool(self._files.grep),
            tool(self._files.edit, sequential=True),
            tool(self._files.write, sequential=True),
            tool(self._commands.shell, sequential=True),
            tool(self._commands.job, sequential=True, polled=True),
            *([tool(self._loaded.skill)] if self._loaded.offered else []),
        ]

    def __repr__(self) -> str:
        return f"Workspace({str(self.folder)!r}, read_only={self.read_only}, mode={self.mode!r})"

    def equip(self, agent: "Agent") -> "Agent":
        """The agent with all of this workspace and `task`. Its own tools come under the rules."""
        look = Tool(self._commands.look, name="shell", approval=self._look_needs_approval)
        helper = agent.derive(
            system=[*(system := self.system), _SUB_AGENT],
            tools=[look, *(tool for tool in self.tools if not tool.sequential)],
            hooks=(),
            output=None,
        )
        guard = self.permissions.guard
        own = [*agent.tools, helper.as_tool("task", _TASK, inherit=True)]
        return agent.derive(
            system=[*agent.system, *system],
            tools=[*map(guard, own), *self.tools, *map(guard, agent.toolsets)],
            hooks=[*agent.hooks, *self.hooks],  # Innermost, to see each call as it will run.
        )

    def close(self) -> None:
        """Stop the jobs. They also end with this process."""
        self.jobs.stop_all()

    @property
    def mode(self) -> Mode:
        return self.permissions.mode

    @mode.setter
    def mode(self, mode: Mode) -> None:
        self.permissions.mode = mode

    @property
    def sandbox_problem(self) -> str | None:
        """Why there is no sandbox on this machine, and how to get one."""
        return self._policy.sandbox.problem

    @property
    def system(self) -> list[Json]:
        """Fragments for the system prompt: where the model works, the skills, and instructions."""
        place = (
            f"You work in the folder {self.folder}, and paths are relative to it. Explore with "
            "list, grep and read. Read a file before you edit or replace it. The user may deny an "
            "edit or a command: do not then try to get the same effect in another way."
        )
        fragments = [{"text": place, "source": SOURCE}]
        if listed := [f"- {s.name}: {s.description}" for s in self._loaded.offered.values()]:
            lead = "Before a task that one of these skills fits, load it with the skill tool."
            fragments.append({"text": "\n".join([lead, *listed]), "source": SOURCE})
        for path, text in self._knowledge.instructions().items():
            is_here = path.parent == self.folder
            name = path.name if is_here else str(path)
            whose = f"The folder's {name}" if is_here else name
            fragments.append({"text": f"{whose} says:\n\n{text}", "source": SOURCE, "path": name})
        return fragments

    @property
    def instructions(self) -> list[Path]:
        """The AGENTS.md and CLAUDE.md files that `system` holds."""
        return [*self._knowledge.instructions()]

    @property
    def skills(self) -> dict[str, Prompt]:
        return self._knowledge.skills

    @property
    def commands(self) -> dict[str, Prompt]:
        """All that `expand` knows, the skills included."""
        return self._knowledge.commands

    @property
    def warnings(self) -> list[str]:
        """Which files of instructions, skills and commands were skipped, and why."""
        _ = self.commands  # They are read on first use.
        return self._knowledge.warnings

    def expand(self, text: str) -> str:
        """`/name words` as the prompt that it stands for. Any other text is left as it is."""
        return self._knowledge.expand(text)

    def review(self, call: ToolCall) -> Review:
        """What a person needs in order to decide on a call, of this workspace's tools or not."""
        plain = Review.of(call, self.permissions)
        if not (tool := next((tool for tool in self.tools if tool.name == call.name), None)):
            return plain
        try:
            given = _arguments(tool, call)
            question = self._question(call.name, given)
            change = self._files.plan(**given).shown if call.name in ("edit", "write") else None
        except ToolError as error:  # Allowing it only gives the model this error.
            return replace(plain, reason=str(error), rules=(), is_allowed=False, is_futile=True)
        reason, rules = question or Question()
        review = replace(plain, reason=reason, rules=rules, is_allowed=question is None)
        if change:
            title = f"{'Create' if change.before is None else 'Edit'} {change.path}"
            return replace(review, title=title, text=change.diff, language="diff", change=change)
        if call.name == "shell":
            title = "Start a background job" if given.get("background") else "Run a command"
            return replace(review, title=title, text=given["command"], language="bash")
        if question:
            real = os.path.realpath(files.meant(self.folder, given.get("path", ".")))
            return replace(review, title=f"Read {given.get('path', '.')}", text=real, language="")
        return review

    def preview(self, call: ToolCall) -> str | None:
        """The diff, the command or the file of a call, not yet made printable, or else None."""
        review = self.review(call)
        if review.language == "":
            return f"{review.text}: {review.reason}"
        return None if review.language == "json" else review.text

    def _needs_approval(self, call: ToolCall, context: ToolContext[Any]) -> bool:
        if not self._question(call.name, call.input):
            return False
        # An editor's buffers cannot be waited for on the loop that would fetch them.
        if call.name in ("edit", "write") and not (self.buffers and running_loop()):
            try:
                self._files.plan(context=context, **call.input)
            except ToolError:  # It cannot succeed, and the tool will say why.
                return False
        return True

    def _look_needs_approval(self, call: ToolCall) -> bool:
        given = {**call.input, "access": "read"}
        return not self.sandbox_problem and self._question("shell", given) is not None

    def _question(self, tool: str, given: Json) -> Question | None:
        self.permissions.check_tool(tool)
        if tool == "shell":
            return self._policy.running(given["command"], given.get("access", "write"), self.mode)
        if tool in ("edit", "write"):
            return self._policy.editing(tool, given["path"])
        if tool in ("read", "grep"):
            return self._files.question_for_read(tool, given.get("path", "."))
        return None

    def _reach(self, call: ToolCall | None) -> list[str] | None:
        """The files that a call can change, or None for any. With no call, for the next turn."""
        is_read_only = self.read_only or self.mode == "read-only"
        if call is None:
            return [] if is_read_only else None
        if call.name in ("edit", "write"):
            try:
                found = files.inside(self.folder, str(call.input.get("path")))
            except (ToolError, ValueError, OSError):
                return []
            return [found.relative_to(self.folder).as_posix()]
        if call.name == "shell":
            only_reads = call.input.get("access") == "read" or is_read_only
            return [] if only_reads and not self.sandbox_problem else None
        return [] if call.name in _CHANGE_NOTHING else None


def _arguments(tool: Tool, call: ToolCall) -> Json:
    """As the tool itself would get them."""
    bound = tool.bind(call, ToolContext(None, None, call.call_id))
    assert isinstance(bound, partial)
    return {key: value for key, value in bound.keywords.items() if key != "context"}
