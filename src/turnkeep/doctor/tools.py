"""A tool round, and what becomes of a call that is forbidden or cut off, or of text after it."""

from turnkeep.core.messages import Native
from turnkeep.doctor.findings import Finding
from turnkeep.doctor.subject import Subject, Trial

_PROMPT = "What is the weather in Paris? Think it over, use the tool, then tell me the degrees."
_TOKENS_TO_CUT = 3
_WORDS_IN_A_LONG_RESULT = 60


def get_weather(city: str) -> str:
    """Current weather in a city."""
    return "18 degrees, sunny"


def tools(subject: Subject) -> Finding:
    trial = subject.ask(_PROMPT, session=subject.session(get_weather))
    if trial.error:
        step = "the tool's result" if trial.replies else "a request with a tool"
        return Finding("fails", f"At {step}: {trial.error}")
    if not trial.blocks("tool_use") or len(trial.replies) < 2:
        return _why_no_call(subject, trial)
    subject.kept["tools"] = trial
    if "18" in trial.words("text", -1):
        found = Finding("works", "The model called the tool, and answered from its result.")
    else:
        found = Finding("not complied", "The model called the tool, but did not use its result.")
    if any("input" not in block for block in _started_calls(trial)):
        found.quirks["call_without_input"] = "A streamed call starts with no input key."
    forbidden = _first_reply(subject, {"tool_choice": {"type": "none"}})
    if forbidden.blocks("tool_use"):
        found.quirks["tool_choice_ignored"] = "It ignores tool_choice: none."
        subject.traits["honours_tool_choice"] = False
    found.quirks |= _cut_call(subject, trial)
    if _moves_text(subject, trial):
        found.quirks["text_before_result"] = "Text after a tool's result is moved before it."
        subject.traits["results_apart"] = True
    return found


def _first_reply(subject: Subject, fields: dict[str, object]) -> Trial:
    """The round's first request again, with no workaround of the profile in the way."""
    return subject.ask(_PROMPT, subject.kept["tools"].payloads[0] | fields, max_rounds=1)


def _started_calls(trial: Trial) -> list[dict[str, object]]:
    started = (e["content_block"] for e in trial.events if e["type"] == "content_block_start")
    return [block for block in started if block["type"] == "tool_use"]


def _cut_call(subject: Subject, whole: Trial) -> dict[str, str]:
    if (tokens := whole.usage().output_tokens or 0) <= _TOKENS_TO_CUT:
        return {}
    cut = _first_reply(subject, {"max_tokens": tokens - _TOKENS_TO_CUT})
    if cut.meta().get("stop_reason") != "max_tokens":
        return {}
    if cut.blocks("tool_use"):
        return {"cut_call_delivered": "A call that max_tokens cut off is delivered. It never runs."}
    # Only a reply that began exactly as before is known to have reached its call.
    if all(cut.words(kind) == whole.words(kind) for kind in ("thinking", "text")):
        return {"cut_call_dropped": "A call that max_tokens cut off vanishes from the reply."}
    return {}


def _moves_text(subject: Subject, whole: Trial) -> bool:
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


def _why_no_call(subject: Subject, trial: Trial) -> Finding:
    """A schema that reaches the model makes the prompt longer."""
    if "get_weather" in (text := trial.words("text")) and "{" in text:
        return Finding("lost", "The model wrote a call, and the endpoint passed it on as text.")
    if (added := subject.growth(subject.ask(_PROMPT).usage(), trial.usage())) is None:
        return Finding("unclear", "The model called no tool, and no token count shows why.")
    if added <= 0:
        return Finding("lost", "The endpoint drops the tools: the prompt is no longer with them.")
    return Finding("not complied", "The tool reached the model, which did not call it.")
