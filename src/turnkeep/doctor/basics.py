"""Reach, auth, discovery, streaming and usage."""

from itertools import accumulate

from turnkeep.doctor.findings import Finding
from turnkeep.doctor.subject import Subject, Trial

PLAIN_PROMPT = "Greet me in one sentence of about ten words."
_REFUSED_KEY = ("authentication", "permission", "billing")
_PROFILE_BY_OWNER = {"library": "ollama", "llamacpp": "llama-server", "vllm": "vllm"}


def reach(subject: Subject) -> Finding:
    trial = subject.kept["plain"] = subject.ask(PLAIN_PROMPT)
    if trial.error is None:
        return Finding("works", f"{trial.meta()['origin']['model']} answered.")
    if trial.error.category in _REFUSED_KEY:
        return Finding("works", "The endpoint answered.")
    return Finding("fails", str(trial.error))


def auth(subject: Subject) -> Finding:
    if error := subject.kept["plain"].error:
        return Finding("fails", str(error))
    has_key = subject.agent.config["api_key"]
    return Finding("works", "The key is accepted." if has_key else "It needs no api_key.")


def discovery(subject: Subject) -> Finding:
    wanted = subject.kept["plain"].meta()["origin"]["model"]
    models = subject.agent.models()
    own = next((each for each in models if each["id"] in (wanted, f"{wanted}:latest")), None)
    if not models:
        found = Finding("absent", "It lists no models, so the model must be named.")
    elif own is None:
        found = Finding("works", f"It lists {len(models)}, but not {wanted}.")
    else:
        known = "with" if own.get("capabilities") else "without"
        found = Finding("works", f"It lists {len(models)}, {own['id']} {known} its capabilities.")
        if own["id"] != wanted:
            found.quirks["tagged_model"] = f"It lists {wanted} as {own['id']}."
            subject.traits["default_tag"] = "latest"
    if models:
        subject.kind = _PROFILE_BY_OWNER.get(str((own or models[0]).get("owned_by")))
    if not subject.ask(PLAIN_PROMPT, {"model": "no-such-model"}).error:
        found.quirks["any_model_name"] = "It answers to any model name, a misspelt one too."
        subject.traits["takes_any_model_name"] = True
    return found


def streaming(subject: Subject) -> Finding:
    trial = subject.ask(PLAIN_PROMPT, streaming=True)
    kinds = [event["type"] for event in trial.events]
    if trial.error:
        if "requires_message_stop" in str(trial.error):  # All else of the stream was sound.
            subject.traits["requires_message_stop"] = False
            quirk = {"no_message_stop": "Its streams end without message_stop."}
            return Finding("fails", "The preset below accepts its streams as they are.", quirk)
        subject.advised["streaming"] = False
        return Finding("fails", str(trial.error))
    if not (deltas := kinds.count("content_block_delta")):
        return Finding("absent", "The reply came in one piece.")
    subject.kept["streamed"] = trial
    subject.settings["streaming"] = True
    found = Finding("works", f"The reply came in {deltas} pieces.")
    steps = {"content_block_start": 1, "content_block_stop": -1}
    if max(accumulate(steps.get(kind, 0) for kind in kinds)) > 1:
        found.quirks["overlapping_blocks"] = "A block starts before the one before it has stopped."
    return found


def usage(subject: Subject) -> Finding:
    trial = subject.kept.get("streamed", subject.kept["plain"])
    counted = trial.usage()
    if counted.input_tokens is None or counted.output_tokens is None:
        return Finding("absent", f"It does not count both input and output ({counted}).")
    found = Finding("works", str(counted))
    if (early := _first_count(trial)) not in (None, counted.input_tokens):
        found.quirks["early_usage"] = (
            f"message_start says {early} input tokens, and message_delta {counted.input_tokens}."
        )
    return found


def _first_count(trial: Trial) -> object:
    start = next(event for event in trial.events if event["type"] == "message_start")
    first = start["message"].get("usage")
    return first.get("input_tokens") if isinstance(first, dict) else None
