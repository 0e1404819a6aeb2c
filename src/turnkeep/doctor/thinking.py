"""Whether the model thinks, how that is switched, and whether its thinking is taken back."""

from turnkeep.doctor.findings import Finding
from turnkeep.doctor.subject import MAX_OUTPUT_TOKENS, Subject
from turnkeep.util.jsonio import Json

MODE = "anthropic_reasoning_mode"
BUDGETED = {"type": "enabled", "budget_tokens": MAX_OUTPUT_TOKENS // 2}
UNSHAPED: Json = {"thinking": None, "output_config": None, "chat_template_kwargs": None}
"""Fields that take out whatever the reasoning controls put in."""

_PROMPT = "Is 1,591 a prime? Work it out with care, then answer in one word."
_SWITCHES = {"adaptive": {"type": "adaptive"}, "manual": BUDGETED}


def thinking(subject: Subject) -> Finding:
    mode = next((each for each in _SWITCHES if each in subject.options(MODE)), None)
    chosen: Json = {MODE: mode} if mode else {}
    trial = subject.ask(_PROMPT, **chosen)
    if mode and trial.error:
        return Finding("fails", f"In the {mode} mode: {trial.error}")
    subject.settings |= chosen
    for name, switch in () if mode or trial.thought else _SWITCHES.items():
        if (trial := subject.ask(_PROMPT, {"thinking": switch})).thought:
            mode, subject.fields["thinking"] = name, switch
            break
    if not trial.thought:
        return Finding("absent", "No thinking came, asked for or not.")
    subject.kept["thinking"] = trial
    how = f"in the {mode} mode" if mode else "unasked"
    shown = "" if trial.words("thinking") else ", but shows none of it"
    found = Finding("works", f"The model thinks {how}{shown}.")
    _try_off(subject, found, [mode or "adaptive"])
    return found


def _try_off(subject: Subject, found: Finding, modes: list[str]) -> None:
    off = subject.ask(_PROMPT, UNSHAPED | {"thinking": {"type": "disabled"}})
    via = {}
    if off.thought:
        found.quirks["disabled_ignored"] = "It ignores thinking: disabled."
        off = subject.ask(_PROMPT, UNSHAPED | {"chat_template_kwargs": {"enable_thinking": False}})
        via = {"via": "chat_template_kwargs"}
    if off.error or off.thought:
        found.detail += " thinking: disabled does not stop it."
    else:
        found.detail += f" {via.get('via', 'thinking: disabled')} stops it."
        subject.traits["reasoning"] = {"modes": ["disabled", *modes], **via}
    if "thinking" in subject.fields:
        subject.traits.setdefault("reasoning", {"modes": modes})
    if "reasoning" in subject.traits:
        subject.supports("reasoning_controls")


def signatures(subject: Subject) -> Finding:
    if "thinking" not in subject.kept:
        return Finding("skipped", "There is no thinking to sign.")
    trial = subject.kept["thinking"]
    given = [block.get("signature") for block in trial.blocks("thinking")]
    following = subject.ask("Thank you. Answer with: done", session=trial.session)
    if following.error or any(notice.kind == "recovery" for notice in following.notices):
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
