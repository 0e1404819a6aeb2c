"""The probes that fit any provider."""

from turnkeep.doctor.subject import Finding, Subject, Trial

PLAIN_PROMPT = "Greet me in one sentence of about ten words."
_TOOL_PROMPT = (
    "What is the weather in Paris? Think it over, use the tool, then tell me the degrees."
)
_REFUSED_KEY = ("authentication", "permission", "billing")


def reach(subject: Subject) -> Finding:
    trial = subject.kept["plain"] = subject.ask(PLAIN_PROMPT)
    if trial.error is None:
        return Finding("works", f"{subject.model or 'It'} answered.")
    if trial.error.category in _REFUSED_KEY:
        return Finding("works", "The endpoint answered.")
    return Finding("fails", str(trial.error))


def auth(subject: Subject) -> Finding:
    if error := subject.kept["plain"].error:
        return Finding("fails", str(error))
    has_key = subject.agent.config.get("api_key")
    return Finding("works", "The key is accepted." if has_key else "It needs no api_key.")


def discovery(subject: Subject) -> Finding:
    models = subject.models = subject.agent.models()
    if not models:
        return Finding("absent", "It lists no models, so the model must be named.")
    if (own := subject.listed()) is None:
        return Finding("works", f"It lists {len(models)}, but not {subject.model}.")
    known = "with" if own.get("capabilities") else "without"
    return Finding("works", f"It lists {len(models)}, {own['id']} {known} its capabilities.")


def streaming(subject: Subject) -> Finding:
    if "streaming" not in subject.settings:
        return Finding("skipped", "The provider has no setting for it.")
    trial = subject.kept["stream"] = subject.ask(PLAIN_PROMPT, streaming=True)
    if trial.error:
        subject.advised["streaming"] = False
        return Finding("fails", str(trial.error))
    if not (pieces := subject.pieces(trial)):
        return Finding("absent", "The reply came in one piece.")
    subject.kept["plain"], subject.settings["streaming"] = trial, True
    return Finding("works", f"The reply came in {pieces} pieces.")


def usage(subject: Subject) -> Finding:
    counted = subject.kept["plain"].usage()
    if counted.input_tokens is None or counted.output_tokens is None:
        return Finding("absent", f"It does not count both input and output ({counted}).")
    return Finding("works", str(counted))


def get_weather(city: str) -> str:
    """Current weather in a city."""
    return "18 degrees, sunny"


def tools(subject: Subject) -> Finding:
    trial = subject.ask(_TOOL_PROMPT, session=subject.session(get_weather))
    if trial.error:
        step = "the tool's result" if trial.replies else "a request with a tool"
        return Finding("fails", f"At {step}: {trial.error}")
    if not trial.meta().get("call_ids") or len(trial.replies) < 2:
        return _why_no_call(subject, trial)
    subject.kept["tools"] = trial
    if "18" in trial.texts[-1]:
        return Finding("works", "The model called the tool, and answered from its result.")
    return Finding("not complied", "The model called the tool, but did not use its result.")


def _why_no_call(subject: Subject, trial: Trial) -> Finding:
    """A schema that reaches the model makes the prompt longer."""
    if "get_weather" in (text := "".join(trial.texts[:1])) and "{" in text:
        return Finding("lost", "The model wrote a call, and the endpoint passed it on as text.")
    if (added := subject.growth(subject.ask(_TOOL_PROMPT).usage(), trial.usage())) is None:
        return Finding("unclear", "The model called no tool, and no token count shows why.")
    if added <= 0:
        return Finding("lost", "The endpoint drops the tools: the prompt is no longer with them.")
    return Finding("not complied", "The tool reached the model, which did not call it.")
