"""Whether an effort gets through. A chat template that takes one writes it into the prompt."""

from collections.abc import Callable

from turnkeep.doctor.basics import PLAIN_PROMPT
from turnkeep.doctor.findings import Finding
from turnkeep.doctor.subject import Subject, Trial
from turnkeep.doctor.thinking import BUDGETED, UNSHAPED
from turnkeep.util.jsonio import Json

_LEVELS = ("low", "medium", "high")
_FEW_TOKENS = 16
_ROUTES: dict[str, Callable[[str], Json]] = {
    "output_config": lambda level: {"output_config": {"effort": level}},
    "chat_template_kwargs": lambda level: {"chat_template_kwargs": {"reasoning_effort": level}},
}


def effort(subject: Subject) -> Finding:
    def ask(fields: Json) -> Trial:
        return subject.ask(PLAIN_PROMPT, UNSHAPED | {"max_tokens": _FEW_TOKENS} | fields)

    bare = ask({}).usage().prompt_tokens

    def shows(trial: Trial) -> bool:
        return bool(bare) and trial.usage().prompt_tokens not in (None, bare)

    official = ask(_ROUTES["output_config"]("high"))
    if official.error:
        return Finding("absent", f"It refuses an effort. {official.error}")
    if shows(official):
        found, route = Finding("works", "output_config.effort changes the prompt."), "output_config"
        budgeted: Json = {"thinking": BUDGETED, "max_tokens": subject.settings["max_tokens"]}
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
