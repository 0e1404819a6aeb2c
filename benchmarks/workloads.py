"""What the scripted model does in each workload, and so what every client must end up with."""

from dataclasses import dataclass

MODEL = "claude-sonnet-4-6"
KEY = "sk-benchmark-not-a-real-key"
SCHEMA = {"type": "object", "properties": {"text": {"type": "string"}}, "required": ["text"]}


@dataclass(frozen=True)
class Workload:
    title: str
    answer: str = "Done."
    delta_size: int = 6
    gap: float = 0
    """Seconds between deltas, so that each comes in a read of its own."""
    rounds: int = 0
    argument: str = "x"
    result: str = "ok"
    conversations: int = 1

    def blocks(self, round_number):
        if round_number >= self.rounds:
            return [self.answer]
        call = {"id": f"toolu_{round_number}", "name": "work", "input": {"text": self.argument}}
        return [{"type": "tool_use", **call}]


def words(count):
    """Of six bytes each, and all different: order gets checked, and LiteLLM refuses repeats."""
    return "".join(f"{number:05} " for number in range(count))


WORKLOADS = {
    "warm-up": Workload("warm-up", rounds=1),
    "short": Workload("a short answer"),
    "dripped": Workload("3,000 deltas, dripped", answer=words(3000), gap=0.0005),
    "burst": Workload("20,000 deltas at once", answer=words(20_000)),
    "tool-input": Workload("200 KB of tool input", delta_size=20, rounds=1, argument=words(34_000)),
    "rounds": Workload("200 tool rounds", delta_size=20, rounds=200, result="data " * 820),
    "crowd": Workload("500 conversations", answer=words(40), gap=0.05, conversations=500),
}
MEASURED = ["dripped", "burst", "tool-input", "rounds", "crowd"]


def prompt(name):
    return f"workload:{name}."
