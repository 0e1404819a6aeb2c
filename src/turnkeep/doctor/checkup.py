"""All the probes, in an order in which each can build on those before it."""

from collections.abc import Callable, Iterator
from typing import Any, Self

from turnkeep.core.usage import Usage
from turnkeep.doctor import advice, bank, basics, caching, effort, thinking, tools
from turnkeep.doctor.findings import Finding
from turnkeep.doctor.subject import MAX_OUTPUT_TOKENS, MAX_REQUESTS, Subject

PROBES: dict[str, Callable[[Subject], Finding]] = {
    "reach": basics.reach,
    "auth": basics.auth,
    "discovery": basics.discovery,
    "streaming": basics.streaming,
    "usage": basics.usage,
    "thinking": thinking.thinking,
    "signatures": thinking.signatures,
    "tools": tools.tools,
    "bank": bank.bank,
    "bank, interrupted": bank.bank_interrupted,
    "effort": effort.effort,
    "caching": caching.caching,
}
_VITAL = ("reach", "auth")


class Checkup:
    """One examination of one endpoint. It takes an Agent's `preset` and settings."""

    def __init__(self, preset: str | None = None, **settings: Any) -> None:
        self._subject = Subject(preset, **settings)
        self._subject.agent.session().check_ready()

    @property
    def plan(self) -> str:
        """What it will spend. Nothing has been sent yet."""
        config = self._subject.agent.config
        where = "the local model" if config["local"] else config["base_url"]
        return (
            f"This sends up to {MAX_REQUESTS} requests to {where}, each for at most "
            f"{MAX_OUTPUT_TOKENS:,} output tokens. Two may have about "
            f"{caching.LONG_PROMPT_TOKENS:,} input tokens; the others have a few lines."
        )

    def run(self) -> Iterator[Finding]:
        """A finding for each probe, as it ends."""
        failed = None
        for name, probe in PROBES.items():
            found = Finding("skipped", f"It needs {failed}.") if failed else probe(self._subject)
            if name in _VITAL and found.verdict == "fails":
                failed = name
            found.probe = name
            yield found

    @property
    def requests(self) -> int:
        return self._subject.requests

    @property
    def usage(self) -> Usage:
        return self._subject.spent

    @property
    def preset(self) -> str | None:
        """TOML to paste into config.toml, once the endpoint has answered."""
        plain = self._subject.kept.get("plain")
        return advice.preset(self._subject) if plain and plain.replies else None

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self._subject.agent.close()
