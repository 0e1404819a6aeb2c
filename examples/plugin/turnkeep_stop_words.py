"""Ends a reply at any of the given words, and records which one it was."""

from turnkeep.core.messages import Draft, Native
from turnkeep.core.plugins import Extension, RequestState
from turnkeep.core.settings import Name, Setting


class StopWords(Extension):
    name = "stop_words"
    required_tags = frozenset({"anthropic"})
    settings = (Setting("stop_words", list[Name], "Words that end a reply.", label="Stop words"),)

    def prepare(self, state: RequestState) -> None:
        if words := state["config"]["stop_words"]:
            state["request"]["payload"]["stop_sequences"] = words

    def finalize(self, state: RequestState) -> None:
        stored = state["accumulator"]["_metadata"]
        if word := stored["response"].get("stop_sequence"):
            stored["stop_word"] = word

    def from_native(self, native: Native, message: Draft) -> None:
        if word := native["_metadata"].get("stop_word"):
            message["metadata"]["stop_word"] = word
