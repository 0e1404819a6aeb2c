"""The jobs of wide.py. Each is one turn, which every interface can run from the same files."""

import json
import random
import sys
from dataclasses import dataclass, field
from pathlib import Path

from turnkeep.testing import thinking, tool_use

MCP_SERVER = Path(__file__).parent.parent / "tests" / "toolsets" / "plain_server.py"
TOOL = '''
def tool_{0}(text: str, count: int = 1) -> str:
    """Tool number {0}.

    Args:
        text: What to work on.
    """
    return text
'''


@dataclass
class Job:
    blocks: list = field(default_factory=list)
    """Of the first reply. Its calls follow, so the next request sends all of it back."""
    calls: list = field(default_factory=lambda: ["tool_0"])
    prompt: str = "Go."
    answer: str = "Done."
    tools: int = 1
    images: int = 0
    mcp_tools: int = 0
    history: list = field(default_factory=list)
    settings: dict = field(default_factory=dict)

    def first_reply(self):
        return [*self.blocks, *(tool_use(name, {"text": "ran"}) for name in self.calls)]

    def write(self, folder):
        from PIL import Image

        (folder / "tools.py").write_text("".join(map(TOOL.format, range(self.tools))))
        (folder / "prompt.txt").write_text(self.prompt, "utf-8")
        (folder / "answer.txt").write_text(self.answer, "utf-8")
        for number in range(self.images):
            noise = Image.frombytes("RGB", (32, 24), random.Random(number).randbytes(32 * 24 * 3))
            noise.resize((400, 300)).save(folder / f"{number}.jpg")
        if self.mcp_tools:
            listed = json.dumps([{"name": f"t{number}"} for number in range(self.mcp_tools)])
            entry = {"command": sys.executable, "args": [str(MCP_SERVER)], "env": {"TOOLS": listed}}
            (folder / "mcp.json").write_text(json.dumps({"mcpServers": {"s": entry}}))


def _small_blocks(count):
    return Job([thinking(f"Step {n}.") if n % 2 else f"Part {n}." for n in range(count)])


def _cjk(characters):
    text = "長い会話も、한 글자도 잃지 않는다🙂👩‍🔬。" * characters
    return Job([text[:characters]], prompt=text[:characters], answer=text[:characters].strip())


def _compaction(count):
    history = [
        {"role": "assistant" if n % 2 else "user", "content": f"Message {n}. " + "lorem " * 150}
        for n in range(count)
    ]
    return Job(history=history, settings={"context_window": 32_000})


# By name: what is counted, how many is usual, and the job for a count.
CASES = {
    "thinking": ("characters of thinking", 120_000, lambda n: Job([thinking("lorem " * (n // 6))])),
    "cjk": ("CJK and emoji characters, each way", 20_000, _cjk),
    "blocks": ("small blocks", 1_000, _small_blocks),
    "tools": (
        "tools, each called once",
        100,
        lambda n: Job(tools=n, calls=[f"tool_{each}" for each in range(n)]),
    ),
    "images": ("images", 50, lambda n: Job(images=n, settings={"context_window": 1_000_000})),
    "compaction": ("messages to compact", 300, _compaction),
    "mcp": (
        "MCP tools, each called once",
        50,
        lambda n: Job(mcp_tools=n, calls=[f"mcp__s__t{each}" for each in range(n)]),
    ),
}
