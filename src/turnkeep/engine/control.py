"""Speaking to a turn from outside: submit, steer, decide, answer and cancel. They block."""

import time
from collections.abc import Callable, Mapping
from dataclasses import replace
from typing import Any

from turnkeep.core.errors import ConfigError, SessionBusy
from turnkeep.core.history import Entry, new_id
from turnkeep.core.inputs import checked_name
from turnkeep.core.messages import ToolCall
from turnkeep.core.secrets import Secret, redact_content
from turnkeep.engine.layers import Layers
from turnkeep.engine.spec import AgentSpec
from turnkeep.engine.turn_input import Prompt, TurnInput
from turnkeep.store.inbox import Letter
from turnkeep.store.journal import Journal
from turnkeep.tools.calls import (
    NOT_RUN,
    SUPERSEDED,
    OpenCall,
    OpenCalls,
    close_calls,
    outside_result,
    take_in,
    waiting_call,
)
from turnkeep.tools.tool import Toolbox, ToolContext, ToolError
from turnkeep.tools.values import Fitter
from turnkeep.util.jsonio import Json, clean, clean_text
from turnkeep.util.limits import MAX_STEERING_BYTES, MIB

_PATIENCE_SECONDS = 2.0


def submit(spec: AgentSpec, journal: Journal, prompt: Prompt, options: Json) -> str:
    name, layers = spec.required_name(), spec.layers
    if not (store := journal.store):
        raise ConfigError(
            "Only a stored session takes submit. Give it an id, and the Agent a store."
        )
    own_id = options.pop("request_id", None)
    request_id = checked_name(own_id or f"turn_{new_id()}", "request_id")
    unstorable = [key for key in ("context", "output") if options.get(key) is not None]
    given = replace(TurnInput.of(prompt or "", options, spec), output=None)
    if unstorable := unstorable + [k for k, v in options.items() if isinstance(v, Secret)]:
        raise ConfigError(
            f"{unstorable[0]} is never stored, so submit does not take it. "
            "Have the worker's prepare function return it."
        )
    looks_back = own_id is not None or given.idempotency_key is not None
    history, overrides = journal.refresh() if looks_back else journal.history, journal.row.overrides
    config = layers.config(overrides, given.config)
    entry = given.entry(layers.converter(overrides | given.config), config)
    entry.meta.update({**given.notes(layers, overrides, config), "request_id": request_id})
    for key in ("settings", "notices"):  # The worker's settings may not be these.
        entry.native["_metadata"].pop(key, None)
    if given.idempotency_key in history.turn_by_key:
        first, status = history.entries[history.turn_by_key[given.idempotency_key]], "idle"
    elif request_id in history.turn_by_request:
        raise ConfigError(f"Request id {request_id!r} is in use. Give each its own.")
    else:
        steps = store.queue.submit_steps(
            journal.row, name, entry, config["max_queued"], history.head
        )
        first, status = journal.perform(steps)
    if first.message != entry.message:
        raise ConfigError(
            f"The idempotency_key {given.idempotency_key!r} was used with another prompt. "
            "Give each question a key of its own."
        )
    if status == "waiting":
        _end_open_turn(layers, journal, SUPERSEDED)
    return str(first.meta.get("request_id", request_id))


def steer(layers: Layers, journal: Journal, text: str) -> bool:
    if not (isinstance(text, str) and text.strip()):
        raise ConfigError("steer takes a string that is not empty.")
    if len(text) > MAX_STEERING_BYTES:
        raise ConfigError(
            f"Steering is limited to {MAX_STEERING_BYTES // MIB} MiB. Send it as a prompt."
        )
    overrides = journal.row.overrides
    words = clean_text(redact_content(text, layers.config(overrides).secrets))
    entry = layers.converter(overrides).entry("nudge", "user", words)
    entry.meta["steering"] = True
    return journal.post(Letter("steering", entry))


def pending(layers: Layers, journal: Journal) -> list[ToolCall]:
    return [call for each in _open_now(layers, journal).values() for call in each.pending]


def decide(
    spec: AgentSpec,
    journal: Journal,
    call_id: str,
    allow: bool,
    reason: str | None,
    input: Json | None,
) -> None:
    if not isinstance(allow, bool):
        raise ConfigError("allow is True or False.")
    if not isinstance(reason, str | None):
        raise ConfigError("reason is a string.")
    if input is not None and not (allow and isinstance(input, Mapping)):
        raise ConfigError("input is a mapping of arguments, and goes with allow=True.")

    def redacted(value: Any) -> Any:
        return redact_content(value, journal.secrets(spec.layers.config(journal.row.overrides)))

    def entry(calls: dict[str, OpenCall]) -> Entry:
        # One that waits for an outside result can only be denied.
        waits_for = ["approval"] if allow else ["approval", "result"]
        each, call = waiting_call(calls, call_id, waits_for, "a decision")
        more = {}
        if input is not None and input != call.input:
            more["input"] = redacted(_checked_input(spec.tools, each, call, input))
        words = reason and clean_text(redacted(reason))
        return each.decision_entry(call_id, allow, words, **more)

    _settle(spec.layers, journal, entry)


def answer(layers: Layers, journal: Journal, call_id: str, result: Any) -> None:
    def entry(calls: dict[str, OpenCall]) -> Entry:
        config, converter = (
            layers.config(journal.row.overrides),
            layers.converter(journal.row.overrides),
        )
        fitter = Fitter(converter.provider, config, journal.secrets(config))
        return outside_result(calls, call_id, result, converter, fitter)

    _settle(layers, journal, entry)


def cancel(layers: Layers, journal: Journal, only: str | None = None) -> bool:
    """What the store knows of. A turn of this process is also cancelled through its task."""
    if journal.store:
        was_any, is_open = journal.store.queue.cancel(journal.row.key, only)
    else:
        was_any = is_open = journal.row.status in ("waiting", "interrupted")
    if is_open:
        _end_open_turn(layers, journal, NOT_RUN, is_cancel=True)
    return was_any


def _checked_input(tools: Toolbox, each: OpenCall, call: ToolCall, input: Json) -> Json:
    """A tool that is not known here, such as a toolset's, checks them when it runs."""
    tool = tools.by_name.get(each.call.name)
    if tool and tool.agent and call.call_id != each.call.call_id:
        tool = tool.agent.tools.by_name.get(call.name)
    try:
        arguments: Json = clean(input)
        if tool and tool.fn:
            tool.bind(replace(call, input=arguments), ToolContext(None, None, call.call_id))
    except (ValueError, ToolError) as error:
        raise ConfigError(f"That input is refused. {error}") from None
    return arguments


def _open_now(layers: Layers, journal: Journal) -> dict[str, OpenCall]:
    posted = journal.posted()  # First, as the turn may be moving them into history.
    calls = OpenCalls().of(journal.refresh(), layers.converter(journal.row.overrides))
    take_in(calls, posted)
    return calls


def _settle(layers: Layers, journal: Journal, make: Callable[[dict[str, OpenCall]], Entry]) -> None:
    """Store the entry, or leave it for the turn if that is running."""
    deadline = time.monotonic() + _PATIENCE_SECONDS
    while True:
        try:
            with journal.claimed() as history:
                kept: OpenCalls = journal.cache.setdefault("open_calls", OpenCalls())
                converter = layers.converter(journal.row.overrides)
                if letters := journal.decisions:  # Left for a turn that ended first.
                    settled = take_in(OpenCalls().of(history, converter), letters)
                    journal.perform(journal.append_steps(settled, letters))
                entry = make(calls := kept.of(history, converter))
                # Calls tend to be settled in order, so the last are the likeliest to wait.
                waiting = (c.call_id for each in reversed(calls.values()) for c in each.pending)
                is_last = all(call_id == entry.meta["call_id"] for call_id in waiting)
                if is_last and journal.row.request_id in journal.perform(journal.queue_steps()):
                    journal.append([entry], status="queued")
                else:
                    journal.append([entry])
                return
        except SessionBusy:
            if journal.post(Letter("decision", make(_open_now(layers, journal)))):
                return
            if time.monotonic() > deadline:
                raise
        time.sleep(0.005)


def _end_open_turn(layers: Layers, journal: Journal, why: str, *, is_cancel: bool = False) -> None:
    """A turn that nobody is running: its calls get results, and it is over."""
    deadline = time.monotonic() + _PATIENCE_SECONDS
    while True:
        try:
            with journal.claimed() as history:
                if history.needs_reply and (is_cancel or journal.row.status == "waiting"):
                    converter = layers.converter(journal.row.overrides)
                    entries = close_calls(history, journal.mail, converter, why)
                    failure = Entry("failure", meta={"stop_reason": "cancelled"})
                    journal.append([*entries, *([failure] if is_cancel else [])], status="stopped")
                return
        except SessionBusy as busy:
            if busy.request_id or time.monotonic() > deadline:  # Someone has gone on with it.
                return
        time.sleep(0.005)
