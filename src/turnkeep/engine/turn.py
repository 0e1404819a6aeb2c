"""One turn from end to end: the claim, the prompt, its rounds, and the record of how it ended."""

import logging
import time
from dataclasses import replace
from typing import Any

from turnkeep.core.errors import ConfigError, OutputError, TurnkeepError
from turnkeep.core.events import Emit, NoticeEvent
from turnkeep.core.history import Entry, History, Status
from turnkeep.core.messages import OUTPUT_TOOL, Reply
from turnkeep.core.usage import Usage
from turnkeep.engine import views
from turnkeep.engine.journal import Journal
from turnkeep.engine.model import Exchange
from turnkeep.engine.opening import opening_turn, prompt_entry
from turnkeep.engine.questions import what_differs
from turnkeep.engine.rounds import Rounds
from turnkeep.engine.spec import AgentSpec
from turnkeep.engine.tasks import TurnTask
from turnkeep.engine.tokens import estimated_usage
from turnkeep.engine.turn_input import Remembered, TurnInput, remember, resumed, unsent
from turnkeep.store.commits import Steps
from turnkeep.tools.calls import open_calls, pending
from turnkeep.util.jsonio import Json, clean_text, dumps
from turnkeep.util.threads import checkpoint, in_thread

log = logging.getLogger("turnkeep")


class Turn:
    def __init__(
        self,
        runtime: AgentSpec,
        journal: Journal,
        order: TurnInput,
        run: TurnTask,
        reader: Emit | None,
        remembered: Remembered,
    ) -> None:
        self._remembered = remembered
        self._runtime = runtime
        self._journal = journal
        self._order = order
        self._run = run
        self._reader = reader
        self._converter = runtime.converter(journal.row.overrides)
        self._exchange: Exchange | None = None

    async def perform(self) -> Reply[Any]:
        journal, order, began = self._journal, self._order, time.time()
        prompt = None
        try:
            if order.attachments:  # Slow work, which must not hold up the store's thread.
                config = self._runtime.config(journal.row.overrides, order.config)
                prompt = await in_thread(prompt_entry, order, self._converter, config)
            await self._runtime.runs.outwait(journal.row.key, self._run)
            earlier = await journal.aperform(self._beginning(prompt))
        except BaseException as error:
            if order.prompt is not None:
                unsent.note(journal.row.key, began, error)
            raise
        unsent.forget(journal.row.key)
        return self._with_output(earlier or await self._go_on())

    async def _go_on(self) -> Reply[Any]:
        journal = self._journal
        status: Status = "failed"
        try:
            if journal.history.needs_reply:
                await checkpoint()  # A cancel that waited for the prompt's commit lands here.
                self._exchange = exchange = await Exchange.open(
                    self._runtime, journal, self._config, self._run.request_id, self._reader
                )
                exchange.inherited = self._inherited
                for notice in self._notices:
                    exchange.notify(NoticeEvent("attachment", notice))
                if self._lost:
                    is_same_turn = journal.history.last_prompt < self._inherited
                    await exchange.charge_lost_request(self._lost, in_turn=is_same_turn)
                rounds = Rounds(self._runtime, exchange, self._converter, self._order)
                await exchange.trace.turn(rounds.run())
            if (status := journal.history.status) not in ("idle", "waiting"):
                status = "stopped"
            return self._reply(journal.history.last_prompt)
        except BaseException as error:
            status = "failed" if isinstance(error, Exception) else "stopped"
            await journal.aperform(self._recording_failure(error))
            raise
        finally:
            await journal.aperform(journal.releasing(status))

    def _beginning(self, prompt: Entry | None) -> Steps[Reply[Any] | None]:
        """Claim the session and store the prompt, unless this turn has had its answer already."""
        journal, order = self._journal, self._order
        yield from journal.claiming(self._run.request_id, self._run.cancel)
        try:
            self._inherited = len(journal.history.entries)
            began_with: Json = {}
            if order.prompt is None:
                unsent.check(journal)
                order, began_with = resumed(order, self._remembered, self._runtime, journal)
                self._order = order
            self._config = self._runtime.config(journal.row.overrides, began_with, order.config)
            if order.prompt is not None and prompt is None:
                prompt = prompt_entry(order, self._converter, self._config)
            if prompt and (earlier := self._earlier_reply(prompt)):
                yield from journal.releasing()
                return earlier
            self._converter.provider.check_ready(self._config)
            self._notices = prompt.meta.pop("notices", ()) if prompt else ()
            self._lost = self._lost_request()
            yield from opening_turn(
                order, prompt, self._runtime, journal, self._converter, self._config
            )
            history = journal.history
            if prompt and history.entries[history.last_prompt] is prompt:
                remember(order, prompt, self._remembered)
        except BaseException:
            yield from journal.releasing()
            raise
        return None

    def _lost_request(self) -> Usage | None:
        """An estimate of the request that was under way when the last writer died, if one was."""
        history = self._journal.history
        has_died = self._journal.row.status == "running" and history.status == "interrupted"
        if has_died and not open_calls(history, self._converter):
            return estimated_usage(history, self._converter)
        return None

    def _earlier_reply(self, prompt: Entry) -> Reply[Any] | None:
        history, key = self._journal.history, self._order.idempotency_key
        if key is None or key not in history.turn_by_key:
            return None
        start, entries = history.turn_by_key[key], history.entries
        if entries[start].message != prompt.message:
            raise _reused(key, "prompt")
        end = next((i for i in range(start + 1, len(entries)) if entries[i].kind == "prompt"), None)
        if end is None and history.needs_reply:
            return None
        if not any(entry.kind == "reply" for entry in entries[start:end]):
            del history.turn_by_key[key]  # It was cancelled unanswered, so it is asked afresh.
            return None
        if other := what_differs(history, start, self._runtime, self._config, self._order.schema):
            raise _reused(key, other)
        return views.reply(entries[:end], self._converter, start) if end else self._reply(start)

    def _reply(self, start: int) -> Reply[Any]:
        journal = self._journal
        reply = views.reply(journal.history.entries, self._converter, start)
        reply = replace(reply, usage=reply.usage if journal.row.aside else journal.totals.turn)
        if any(call.waits_for == "approval" for call in pending(journal.history, self._converter)):
            return replace(reply, stop_reason="approval")
        return reply

    def _with_output(self, reply: Reply[Any]) -> Reply[Any]:
        if (output := self._order.output) is None:
            return reply
        answers = [
            m for m in reply.messages if m["role"] == "assistant" and "partial" not in m["metadata"]
        ]
        try:
            if not answers:
                raise ValueError("it stopped at a limit before any reply")
            value = output.read(answers[-1])
        except ValueError as error:
            raise OutputError(f"The turn gave no valid output: {error}.", reply) from None
        is_paused = reply.stop_reason == "approval"
        calls = answers[-1]["metadata"].get("tool_calls", ())
        written = (dumps(call["input"]).decode() for call in calls if call["name"] == OUTPUT_TOOL)
        return replace(
            reply,
            text=next(written, reply.text),
            output=value,
            stop_reason="approval" if is_paused else "end_turn",
        )

    def _recording_failure(self, error: BaseException) -> Steps[None]:
        """A cancelled turn keeps its prompt. One that failed before any reply is set aside."""
        journal, history = self._journal, self._journal.history
        cancelled = not isinstance(error, Exception)
        meta: Json = {"stop_reason": "cancelled" if cancelled else "error"}
        if isinstance(error, TurnkeepError):
            meta["error"] = error.to_dict() | {"message": clean_text(str(error))}
            log.info(
                "Request %s failed: %s", self._run.request_id, error, extra={"error": meta["error"]}
            )
        if journal.totals.turn.estimated:
            meta |= journal.totals.snapshot()
        failure = Entry("failure", (self._exchange and self._exchange.partial) or {}, meta)
        try:
            if not cancelled and _can_be_set_aside(history):
                yield from journal.rewinding(history.last_prompt, failure)
            else:
                yield from journal.appending([failure])
        except TurnkeepError as trouble:  # The first error is the one that the caller needs.
            log.warning(
                "The failure of request %s was not stored. %s", self._run.request_id, trouble
            )


def _reused(key: str, what: str) -> ConfigError:
    return ConfigError(
        f"The idempotency_key {key!r} was used with another {what}, so its answer is not to this "
        "question. Give each question a key of its own."
    )


def _can_be_set_aside(history: History) -> bool:
    """Not once a reply has followed the prompt, or an edit that would be lost along with it."""
    since = history.entries[history.last_prompt + 1 :]
    return all(entry.kind in ("setup", "failure") for entry in since)
