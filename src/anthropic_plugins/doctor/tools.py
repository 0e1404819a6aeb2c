"""What becomes of a call that is forbidden or cut off, or of text after it."""

from anthropic_plugins.doctor.subject import MessagesSubject, blocks, words
from turnkeep.core.messages import Native
from turnkeep.doctor import probes
from turnkeep.doctor.subject import Finding, Trial

_TOKENS_TO_CUT = 3
_WORDS_IN_A_LONG_RESULT = 60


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
