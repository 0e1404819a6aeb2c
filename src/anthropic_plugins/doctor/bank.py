"""The bank-file tests: can the model recall a number that only its earlier thinking holds?

It picks six digits, and reads the line that the last two name. So the call shows which number it
meant without giving the number away.
"""

import re
import secrets

from anthropic_plugins.doctor.subject import MessagesSubject, blocks, words
from turnkeep.doctor.subject import Finding, Trial
from turnkeep.util.jsonio import Json

_PROMPT = (
    "This is a memory game. Think first: pick a random six-digit number, and note it in your "
    "thinking. Do not write it anywhere else yet. Call read_bank_line with its last two digits. "
    "When you have the line, answer with the whole number and the line's code."
)
_INTERRUPTION = "Before you go on: what was your six-digit number, and the line's code?"
_NUMBER = re.compile(r"(?<!\d)\d{3}[, ]?\d{3}(?!\d)")


def bank(subject: MessagesSubject, *, interrupted: bool = False) -> Finding:
    """Whether thinking lasts from a call to its result, or past a user's message too."""
    if "thinking" not in subject.kept:
        return Finding("skipped", "The model does not think.")
    codes = ["".join(secrets.choice("BCDFGHJKLMNPQRSTVWXZ") for _ in range(8)) for _ in range(100)]

    def read_bank_line(line: int) -> str:
        """Read one line of the bank file, which has the lines 0 to 99."""
        return f"Code: {codes[line % 100]}"

    session = subject.session(read_bank_line)
    first = last = subject.ask(_PROMPT, session=session, max_rounds=1 if interrupted else 2)
    if first.error:
        return Finding("fails", str(first.error))
    try:
        numbers, line = _secret(first)
    except ValueError as fault:
        return _without_the_model(subject, str(fault), interrupted)
    if interrupted:
        last = subject.ask(_INTERRUPTION, session=session, max_rounds=1)
        if last.error:
            return Finding("fails", str(last.error))
    answer = words(last, "text", -1)
    if not numbers & _numbers_in(answer):
        return _blame(subject, last.payloads[-1], last, "did not give its number")
    if codes[line] not in answer:
        return Finding("not complied", "The model gave its number, but not the line.")
    return Finding("works", "The model gave the number that only its thinking held, and the line.")


def _secret(trial: Trial) -> tuple[set[str], int]:
    """The numbers that the model may have meant, and their line. ValueError says what it did."""
    calls = blocks(trial, "tool_use")
    if not calls or trial.meta()["stop_reason"] != "tool_use":
        raise ValueError("called no tool")
    line = str(calls[0]["input"].get("line")).zfill(2)
    meant = {number for number in _numbers_in(words(trial, "thinking")) if number[-2:] == line}
    if meant & _numbers_in(f"{words(trial, 'text')} {[call['input'] for call in calls]}"):
        raise ValueError("gave its number away")
    if not meant:
        raise ValueError("showed no number for that line in its thinking")
    return meant, int(line)


def _numbers_in(text: str) -> set[str]:
    return {re.sub("[, ]", "", number) for number in _NUMBER.findall(text)}


def _without_the_model(subject: MessagesSubject, fault: str, interrupted: bool) -> Finding:
    """The endpoint's part can still be measured, on the tool round of an earlier probe."""
    round_trip = subject.kept.get("tools")
    if not round_trip or not words(round_trip, "thinking"):
        return Finding("not complied", f"The model {fault}.")
    payload = round_trip.payloads[-1]
    if not interrupted:
        return _blame(subject, payload, round_trip, fault)
    asked = {"role": "user", "content": [{"type": "text", "text": "Answer with: done"}]}
    payload = payload | {"messages": [*payload["messages"], asked]}
    return _blame(subject, payload, subject.replay(payload, lambda block: block), fault)


def _blame(subject: MessagesSubject, payload: Json, sent: Trial, fault: str) -> Finding:
    """Thinking that reaches the model makes its prompt longer."""
    if not any(b["type"] == "thinking" for each in payload["messages"] for b in each["content"]):
        return Finding("lost", "The thinking was not sent back. See unsigned_thinking.")
    stripped = subject.replay(payload, lambda _: None)
    if (added := subject.growth(stripped.usage(), sent.usage(-1))) is None:
        return Finding("unclear", f"The model {fault}, and no token count shows whose fault it is.")
    if added <= 0:
        return Finding("lost", "The endpoint drops the thinking: the prompt is no longer with it.")
    return Finding(
        "not complied",
        f"The model {fault}. The endpoint does pass thinking on: {added} more tokens.",
    )
