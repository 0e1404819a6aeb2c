"""The quirks of an endpoint: its discovery, streams, usage, cache, thinking and tools."""

import secrets
from collections.abc import Callable
from itertools import accumulate

from anthropic_plugins.doctor.subject import MessagesSubject, blocks, thought, words
from turnkeep.core.messages import Native
from turnkeep.doctor import probes
from turnkeep.doctor.subject import MAX_OUTPUT_TOKENS, Finding, Trial
from turnkeep.util.jsonio import Json, as_mapping

_CACHING = "enable_prompt_caching"
_LEDGER_LINE = "Line {} of the ledger is in order.\n"
_SHORT, _LONG = 10, 520
_MODE = "anthropic_reasoning_mode"
_BUDGETED = {"type": "enabled", "budget_tokens": MAX_OUTPUT_TOKENS // 2}
_UNSHAPED: Json = {"thinking": None, "output_config": None, "chat_template_kwargs": None}
"""Fields that take out whatever the reasoning controls put in."""

_PUZZLE = "Is 1,591 a prime? Work it out with care, then answer in one word."
_THINKING_ON = {"adaptive": {"type": "adaptive"}, "manual": _BUDGETED}
_LEVELS = ("low", "medium", "high")
_FEW_TOKENS = 16
_ROUTES: dict[str, Callable[[str], Json]] = {
    "output_config": lambda level: {"output_config": {"effort": level}},
    "chat_template_kwargs": lambda level: {"chat_template_kwargs": {"reasoning_effort": level}},
}
_TOKENS_TO_CUT = 3
_WORDS_IN_A_LONG_RESULT = 60


def discovery(subject: MessagesSubject) -> Finding:
    found = probes.discovery(subject)
    if (own := subject.listed()) and own["id"] != subject.model:
        found.quirks["tagged_model"] = f"It lists {subject.model} as {own['id']}."
        subject.traits["default_tag"] = "latest"
    if not subject.ask(probes.PLAIN_PROMPT, {"model": "no-such-model"}).error:
        found.quirks["any_model_name"] = "It answers to any model name, a misspelt one too."
        subject.traits["takes_any_model_name"] = True
    return found


def streaming(subject: MessagesSubject) -> Finding:
    found, trial = probes.streaming(subject), subject.kept["stream"]
    if "requires_message_stop" in str(trial.error):  # All else of the stream was sound.
        del subject.advised["streaming"]
        subject.traits["requires_message_stop"] = False
        quirk = {"no_message_stop": "Its streams end without message_stop."}
        return Finding("fails", "The preset below accepts its streams as they are.", quirk)
    steps = {"content_block_start": 1, "content_block_stop": -1}
    open_blocks = accumulate(steps.get(event["type"], 0) for event in trial.events)
    if found.verdict == "works" and max(open_blocks) > 1:
        found.quirks["overlapping_blocks"] = "A block starts before the one before it has stopped."
    return found


def usage(subject: MessagesSubject) -> Finding:
    found, trial = probes.usage(subject), subject.kept["plain"]
    first = next(e["message"] for e in trial.events if e["type"] == "message_start").get("usage")
    early = as_mapping(first).get("input_tokens")
    if found.verdict == "works" and early not in (None, late := trial.usage().input_tokens):
        words = f"message_start says {early} input tokens, and message_delta {late}."
        found.quirks["early_usage"] = words
    return found


def caching(subject: MessagesSubject) -> Finding:
    is_offered = _CACHING in subject.elements
    # A long prompt takes minutes on a local server, which caches a short one just as well.
    if read := _twice(subject, _SHORT, {})[1].usage().cache_read_tokens:
        return Finding("works", f"It read {read:,} tokens of a short prompt from its cache.")
    if read is None and not is_offered:
        return Finding("absent", "It reports no cache counts.")
    fields = {} if is_offered else {"cache_control": {"type": "ephemeral"}}
    first, again = _twice(subject, _LONG, fields)
    if error := first.error or again.error:
        return Finding("fails" if is_offered else "absent", str(error))
    if not (read := again.usage().cache_read_tokens):
        return Finding("absent", "A long prompt, sent twice, was not read from a cache.")
    if not (written := first.usage().cache_write_tokens):
        return Finding("works", f"It read {read:,} tokens of a long prompt from its cache.")
    subject.supports("prompt_caching")
    return Finding("works", f"It wrote {written:,} tokens to its cache, then read {read:,}.")


def _twice(subject: MessagesSubject, lines: int, fields: Json) -> tuple[Trial, Trial]:
    # The first words are new, or an earlier run's entry would be read.
    ledger = "".join(_LEDGER_LINE.format(number) for number in range(lines))
    prompt = f"Ledger {secrets.randbelow(10**9)}\n{ledger}Answer with: done"
    on: Json = {_CACHING: True} if _CACHING in subject.elements else {}
    first = subject.ask(prompt, fields, **on)
    return first, first if first.error else subject.ask(prompt, fields, **on)


def thinking(subject: MessagesSubject) -> Finding:
    offered = [option["value"] for option in subject.elements.get(_MODE, {}).get("options", ())]
    mode = next((each for each in _THINKING_ON if each in offered), None)
    chosen: Json = {_MODE: mode} if mode else {}
    trial = subject.ask(_PUZZLE, **chosen)
    if mode and trial.error:
        return Finding("fails", f"In the {mode} mode: {trial.error}")
    subject.settings |= chosen
    for name, switch in () if mode or thought(trial) else _THINKING_ON.items():
        if thought(trial := subject.ask(_PUZZLE, {"thinking": switch})):
            mode, subject.fields["thinking"] = name, switch
            break
    if not thought(trial):
        return Finding("absent", "No thinking came, asked for or not.")
    subject.kept["thinking"] = trial
    how = f"in the {mode} mode" if mode else "unasked"
    shown = "" if words(trial, "thinking") else ", but shows none of it"
    found = Finding("works", f"The model thinks {how}{shown}.")
    _try_off(subject, found, [mode or "adaptive"])
    return found


def _try_off(subject: MessagesSubject, found: Finding, modes: list[str]) -> None:
    off = subject.ask(_PUZZLE, _UNSHAPED | {"thinking": {"type": "disabled"}})
    via = {}
    if thought(off):
        found.quirks["disabled_ignored"] = "It ignores thinking: disabled."
        off = subject.ask(_PUZZLE, _UNSHAPED | {"chat_template_kwargs": {"enable_thinking": False}})
        via = {"via": "chat_template_kwargs"}
    if off.error or thought(off):
        found.detail += " thinking: disabled does not stop it."
    else:
        found.detail += f" {via.get('via', 'thinking: disabled')} stops it."
        subject.traits["reasoning"] = {"modes": ["disabled", *modes], **via}
    if "thinking" in subject.fields:
        subject.traits.setdefault("reasoning", {"modes": modes})
    if "reasoning" in subject.traits:
        subject.supports("reasoning_controls")


def signatures(subject: MessagesSubject) -> Finding:
    if "thinking" not in subject.kept:
        return Finding("skipped", "There is no thinking to sign.")
    trial = subject.kept["thinking"]
    given = [block.get("signature") for block in blocks(trial, "thinking")]
    following = subject.ask("Thank you. Answer with: done", session=trial.session)
    if following.error or any(e.type == "notice" and e.kind == "recovery" for e in following.shown):
        if not all(given):
            subject.advised["unsigned_thinking"] = "omit"
        reason = following.error or "turnkeep has to leave it out."
        return Finding("fails", f"The endpoint refuses its own thinking. {reason}")
    if not all(given):
        quirk = (
            {"no_signature": "Thinking has no signature."}
            if None in given
            else {"empty_signature": "Thinking has an empty signature."}
        )
        return Finding("absent", "Its thinking is unsigned, and is taken back as it is.", quirk)
    forged = subject.replay(following.payloads[-1], lambda block: block | {"signature": "forged"})
    if forged.error and forged.error.category == "invalid_request":
        return Finding("works", "Signed thinking is taken back, and a forged signature is refused.")
    if forged.error:
        return Finding("unclear", f"Signed thinking is taken back. With a forgery: {forged.error}")
    quirk = {"signature_unchecked": "It accepts a forged signature."}
    return Finding("works", "Signed thinking is taken back.", quirk)


def effort(subject: MessagesSubject) -> Finding:
    """A chat template that takes an effort writes it into the prompt."""

    def ask(fields: Json) -> Trial:
        return subject.ask(probes.PLAIN_PROMPT, _UNSHAPED | {"max_tokens": _FEW_TOKENS} | fields)

    bare = ask({}).usage().prompt_tokens

    def shows(trial: Trial) -> bool:
        return bool(bare) and trial.usage().prompt_tokens not in (None, bare)

    official = ask(_ROUTES["output_config"]("high"))
    if official.error:
        return Finding("absent", f"It refuses an effort. {official.error}")
    if shows(official):
        found, route = Finding("works", "output_config.effort changes the prompt."), "output_config"
        budgeted: Json = {"thinking": _BUDGETED, "max_tokens": subject.settings["max_tokens"]}
        both = ask(budgeted | _ROUTES[route]("high")).usage().prompt_tokens
        if both and both == ask(budgeted).usage().prompt_tokens:
            found.quirks["budget_discards_effort"] = "With a thinking budget it drops the effort."
    elif (
        unknown := ask(_ROUTES["output_config"]("no-such-level")).error
    ) and not unknown.retryable:
        found = Finding("works", "It takes output_config.effort, and refuses an unknown level.")
        route = "output_config"
    elif shows(ask(_ROUTES[route := "chat_template_kwargs"]("high"))):
        quirk = {"effort_ignored": "It ignores output_config.effort."}
        found = Finding("works", "The effort in chat_template_kwargs changes the prompt.", quirk)
    else:
        return Finding("unclear", "It takes any effort, and none leaves a trace in the prompt.")
    levels = [level for level in _LEVELS if level == "high" or not ask(_ROUTES[route](level)).error]
    reasoning = subject.traits.setdefault("reasoning", {})
    reasoning["efforts"] = levels
    if route == "chat_template_kwargs":
        reasoning["via"] = route
    subject.supports("reasoning_controls")
    return found


def tools(subject: MessagesSubject) -> Finding:
    found = probes.tools(subject)
    if not (trial := subject.kept.get("tools")):
        return found
    if any("input" not in block for block in _started_calls(trial)):
        found.quirks["call_without_input"] = "A streamed call starts with no input key."
    forbidden = _first_reply(subject, {"tool_choice": {"type": "none"}})
    if blocks(forbidden, "tool_use"):
        found.quirks["tool_choice_ignored"] = "It ignores tool_choice: none."
        subject.traits["honours_tool_choice"] = False
    found.quirks |= _cut_call(subject, trial)
    if _moves_text(subject, trial):
        found.quirks["text_before_result"] = "Text after a tool's result is moved before it."
        subject.traits["results_apart"] = True
    return found


def _first_reply(subject: MessagesSubject, fields: dict[str, object]) -> Trial:
    """The round's first request again, with no workaround of the profile in the way."""
    return subject.ask("(replaced)", subject.kept["tools"].payloads[0] | fields, max_rounds=1)


def _started_calls(trial: Trial) -> list[dict[str, object]]:
    started = (e["content_block"] for e in trial.events if e["type"] == "content_block_start")
    return [block for block in started if block["type"] == "tool_use"]


def _cut_call(subject: MessagesSubject, whole: Trial) -> dict[str, str]:
    if (tokens := whole.usage().output_tokens or 0) <= _TOKENS_TO_CUT:
        return {}
    cut = _first_reply(subject, {"max_tokens": tokens - _TOKENS_TO_CUT})
    if cut.meta().get("stop_reason") != "max_tokens":
        return {}
    if blocks(cut, "tool_use"):
        return {"cut_call_delivered": "A call that max_tokens cut off is delivered. It never runs."}
    # Only a reply that began exactly as before is known to have reached its call.
    if all(words(cut, kind) == words(whole, kind) for kind in ("thinking", "text")):
        return {"cut_call_dropped": "A call that max_tokens cut off vanishes from the reply."}
    return {}


def _moves_text(subject: MessagesSubject, whole: Trial) -> bool:
    """A cache is read up to the first change. So new text that is moved up uncaches the result."""
    if not whole.usage(-1).cache_read_tokens:
        return False
    *before, last = whole.payloads[-1]["messages"]
    long = "sunny " * _WORDS_IN_A_LONG_RESULT
    results = [each | {"content": long} for each in last["content"] if "tool_use_id" in each]

    def cached(*contents: list[Native]) -> int:
        messages = [*before, *({"role": "user", "content": each} for each in contents)]
        # Some chat templates drop thinking once a user has spoken, which would change it too.
        trial = subject.replay(whole.payloads[-1] | {"messages": messages}, lambda _: None)
        return trial.usage().cache_read_tokens or 0

    one, two, three = ({"type": "text", "text": text} for text in ("Good.", "Fine.", "Thanks."))
    cached(results, [one])
    apart, together = cached(results, [two]), cached([*results, three])
    return 0 < together <= apart - _WORDS_IN_A_LONG_RESULT
