"""Sub-agents side by side, and a typed report that streams.

Try it: python examples/research.py "Compare Lima and Quito."
"""

import sys
from dataclasses import dataclass

from turnkeep import Agent


@dataclass
class Report:
    findings: list[str]
    conclusion: str


def main(question: str, **settings) -> None:
    with Agent(**settings) as base:
        researcher = base.derive(name="researcher", system="Answer in three sentences at most.")
        lead = base.derive(
            system="Split the question, give all the parts to researchers at once, then report.",
            tools=[researcher.as_tool(description="Research one question.")],
        )
        shown = 0
        for event in lead.session().stream(question, output=Report):
            if event.type == "tool_call" and event.name == "researcher":
                print(f"Researching: {event.input.get('task')}")
            elif event.type == "output":
                # The last finding may still be growing.
                for finding in event.value.get("findings", [])[shown:-1]:
                    print(f"- {finding}")
                    shown += 1
            elif event.type == "done":
                report, usage = event.reply.output, event.reply.usage
                for finding in report.findings[shown:]:
                    print(f"- {finding}")
                print(f"{report.conclusion} ({usage.output_tokens} tokens, researchers included)")


if __name__ == "__main__":
    main(" ".join(sys.argv[1:]))
