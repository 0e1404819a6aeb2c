"""How a turn asks for structured output: by a schema that the endpoint enforces, or by a tool."""

from turnkeep.core.converter import Converter
from turnkeep.core.errors import ProviderError
from turnkeep.core.events import NoticeEvent
from turnkeep.core.history import Entry, History
from turnkeep.core.messages import OUTPUT_TOOL
from turnkeep.core.records import ReplyMeta, is_answer, is_cut_short
from turnkeep.core.registry import Active
from turnkeep.tools.calls import OpenCall
from turnkeep.tools.output import Output
from turnkeep.tools.tool import Toolbox
from turnkeep.util.jsonio import digest

# What endpoints have refused to enforce, by their address, the model and the schema.
_unenforceable: set[str] = set()


class OutputRoute:
    def __init__(self, output: Output, active: Active, history: History) -> None:
        self.output = output
        self._key = digest([active.config["base_url"], active.model["id"], output.schema])
        has_begun_by_tool = history.rounds and any(t["name"] == OUTPUT_TOOL for t in history.tools)
        self.is_enforced = not (has_begun_by_tool or self._key in _unenforceable) and any(
            each.can_enforce(output.schema, active.tags) for each in active.plugins
        )

    def offered(self, tools: Toolbox) -> Toolbox:
        return tools if self.is_enforced else tools.plus(self.output.tool)

    def fall_back(self, error: ProviderError) -> NoticeEvent | None:
        """Whatever the wording, the schema may be the cause, and the other route loses nothing."""
        if error.category != "invalid_request":
            return None
        self.is_enforced = False
        words = f"The request was refused, so the answer is asked for through {OUTPUT_TOOL}."
        return NoticeEvent("recovery", words, error.to_dict())

    def remember_refusal(self) -> None:
        _unenforceable.add(self._key)

    def judge(
        self, reply: Entry[ReplyMeta], calls: list[OpenCall], converter: Converter
    ) -> list[Entry]:
        """Mark a try at an answer as `final` or `invalid`. Gives what tells the model why."""
        meta = reply.meta
        is_try = is_answer(meta) or any(each.call.name == OUTPUT_TOOL for each in calls)
        if not is_try or is_cut_short(meta):
            return []
        try:
            self.output.read(converter.of(reply))
        except ValueError as error:
            meta["invalid"] = True
            how = "Reply with the JSON alone." if self.is_enforced else f"Call {OUTPUT_TOOL}."
            words = f"That is not a valid answer: {error}. {how}"
            # A call's own result tells the model.
            return [] if calls else [converter.entry("nudge", "user", words)]
        meta["final"] = not meta.get("waiting")
        return []
