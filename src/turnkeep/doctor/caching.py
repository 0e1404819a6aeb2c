"""The same prompt twice, to see whether the second is read from a cache."""

import secrets

from turnkeep.doctor.findings import Finding
from turnkeep.doctor.subject import Subject, Trial
from turnkeep.util.jsonio import Json

LONG_PROMPT_TOKENS = 6000
"""About. Claude caches no prompt under a minimum, which is 4,096 tokens for some models."""
_LINE = "Line {} of the ledger is in order.\n"
_SHORT, _LONG = 10, 520


def caching(subject: Subject) -> Finding:
    is_offered = subject.element("enable_prompt_caching") is not None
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


def _twice(subject: Subject, lines: int, fields: Json) -> tuple[Trial, Trial]:
    # The first words are new, or an earlier run's entry would be read.
    ledger = "".join(_LINE.format(number) for number in range(lines))
    prompt = f"Ledger {secrets.randbelow(10**9)}\n{ledger}Answer with: done"
    on: Json = {"enable_prompt_caching": True} if subject.element("enable_prompt_caching") else {}
    first = subject.ask(prompt, fields, **on)
    return first, first if first.error else subject.ask(prompt, fields, **on)
