"""The quirks of discovery, streaming and usage, and whether a prompt is cached."""

import secrets
from itertools import accumulate

from anthropic_plugins.content.blocks import as_mapping
from anthropic_plugins.doctor.subject import MessagesSubject
from turnkeep.doctor import probes
from turnkeep.doctor.subject import Finding, Trial
from turnkeep.util.jsonio import Json

_SWITCH = "enable_prompt_caching"
_LINE = "Line {} of the ledger is in order.\n"
_SHORT, _LONG = 10, 520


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
    is_offered = _SWITCH in subject.elements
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
    ledger = "".join(_LINE.format(number) for number in range(lines))
    prompt = f"Ledger {secrets.randbelow(10**9)}\n{ledger}Answer with: done"
    on: Json = {_SWITCH: True} if _SWITCH in subject.elements else {}
    first = subject.ask(prompt, fields, **on)
    return first, first if first.error else subject.ask(prompt, fields, **on)
