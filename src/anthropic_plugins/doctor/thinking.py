"""Whether the model thinks, how that and its effort are set, and whether thinking is taken back."""

from collections.abc import Callable

from anthropic_plugins.doctor.subject import MessagesSubject, blocks, thought, words
from turnkeep.doctor import probes
from turnkeep.doctor.subject import MAX_OUTPUT_TOKENS, Finding, Trial
from turnkeep.util.jsonio import Json

_MODE = "anthropic_reasoning_mode"
_BUDGETED = {"type": "enabled", "budget_tokens": MAX_OUTPUT_TOKENS // 2}
_UNSHAPED: Json = {"thinking": None, "output_config": None, "chat_template_kwargs": None}
"""Fields that take out whatever the reasoning controls put in."""

_PROMPT = "Is 1,591 a prime? Work it out with care, then answer in one word."
_SWITCHES = {"adaptive": {"type": "adaptive"}, "manual": _BUDGETED}
_LEVELS = ("low", "medium", "high")
_FEW_TOKENS = 16
_ROUTES: dict[str, Callable[[str], Json]] = {
    "output_config": lambda level: {"output_config": {"effort": level}},
    "chat_template_kwargs": lambda level: {"chat_template_kwargs": {"reasoning_effort": level}},
}


def thinking(subject: MessagesSubject) -> Finding:
    offered = [option["value"] for option in subject.elements.get(_MODE, {}).get("options", ())]
    mode = next((each for each in _SWITCHES if each in offered), None)
    chosen: Json = {_MODE: mode} if mode else {}
    trial = subject.ask(_PROMPT, **chosen)
    if mode and trial.error:
        return Finding("fails", f"In the {mode} mode: {trial.error}")
    subject.settings |= chosen
    for name, switch in () if mode or thought(trial) else _SWITCHES.items():
        if thought(trial := subject.ask(_PROMPT, {"thinking": switch})):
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
    off = subject.ask(_PROMPT, _UNSHAPED | {"thinking": {"type": "disabled"}})
    via = {}
    if thought(off):
        found.quirks["disabled_ignored"] = "It ignores thinking: disabled."
        off = subject.ask(_PROMPT, _UNSHAPED | {"chat_template_kwargs": {"enable_thinking": False}})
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
