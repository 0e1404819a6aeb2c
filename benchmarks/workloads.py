"""What the scripted model does in each workload, and so what every client must end up with."""

from dataclasses import dataclass
from random import Random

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
    in_a_row: int = 1
    """How many times a run does it. The figure is the mean."""
    children: int = 0
    """The first reply gives so many sub-agents the workload `one-round`."""

    @property
    def tool_runs(self):
        """Their arguments. Each round's differs, or the model would seem to be stuck in a loop."""
        own = [f"{self.argument}{number}" for number in range(self.rounds)]
        return own or ["x0"] * self.children

    def blocks(self, results):
        """The reply to a request that holds so many tool results."""
        if results < self.children:
            task = {"task": prompt("one-round")}
            return [_call(number, "delegate", task) for number in range(self.children)]
        if results < self.rounds:
            return [_call(results, "work", {"text": f"{self.argument}{results}"})]
        return [self.answer]


def _call(number, name, arguments):
    return {"type": "tool_use", "id": f"toolu_{number}", "name": name, "input": arguments}


def words(count):
    """Of six bytes each, and all different: order gets checked, and LiteLLM refuses repeats."""
    return "".join(f"{number:05} " for number in range(count))


# Of random letters, since PostgreSQL would compress a pattern to nothing.
_RESULT = "".join(Random(0).choices("abcdefghijklmnopqrstuvwxyz    ", k=4100))
# A request is of the first workload whose prompt it holds.
WORKLOADS = {
    "warm-up": Workload("warm-up", rounds=1),
    "killed": Workload("three tool rounds", rounds=3),
    "short": Workload("a short answer"),
    "chat": Workload("a tool round and 200 deltas", answer=words(200), gap=0.01, rounds=1),
    "dripped": Workload("3,000 deltas, dripped", answer=words(3000), gap=0.0005),
    "burst": Workload("20,000 deltas at once", answer=words(20_000)),
    "tool-input": Workload("200 KB of tool input", delta_size=20, rounds=1, argument=words(34_000)),
    "rounds": Workload("200 tool rounds", delta_size=20, rounds=200, result=_RESULT),
    "crowd": Workload("500 conversations", answer=words(40), gap=0.05, conversations=500),
    "throng": Workload("2,000 conversations", answer=words(40), gap=0.05, conversations=2000),
    "children": Workload("50 sub-agents", delta_size=20, children=50, result=_RESULT),
    "one-round": Workload(
        "A new session, one tool round", delta_size=20, rounds=1, result=_RESULT, in_a_row=20
    ),
}


def prompt(name):
    return f"workload:{name}."
