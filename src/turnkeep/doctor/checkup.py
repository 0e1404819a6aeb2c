"""Runs the probes that the provider offers, or else those that fit any provider."""

from collections.abc import Callable, Iterator, Mapping
from typing import Any, NamedTuple, Self

from turnkeep.agent.agent import Agent
from turnkeep.core.registry import Registry, installed_plugins
from turnkeep.core.usage import Usage
from turnkeep.doctor import advice, probes
from turnkeep.doctor.subject import MAX_OUTPUT_TOKENS, MAX_REQUESTS, Finding, Subject, Tap

Probe = Callable[[Any], Finding]
_VITAL = {"reach": probes.reach, "auth": probes.auth}
_COMMON = {name: getattr(probes, name) for name in ("discovery", "streaming", "usage", "tools")}


class Checks(NamedTuple):
    """What a provider offers: the probes that follow `reach` and `auth`, and their argument.

    A probe takes the `subject`, whose `ask` sends a prompt, and returns a `Finding`.
    """

    probes: Mapping[str, Probe] = _COMMON
    subject: type[Subject] = Subject


class Checkup:
    """One examination of one endpoint. It takes an Agent's `preset` and settings."""

    def __init__(self, preset: str | None = None, **settings: Any) -> None:
        plugins, self._tap = [*(settings.pop("plugins", None) or installed_plugins())], Tap()
        agent = Agent(preset=preset, plugins=[*plugins, self._tap], **settings)
        agent.session().check_ready()
        checks = Registry(plugins).provider(agent.config["provider"]).checks() or Checks()
        self._probes, self._subject = {**_VITAL, **checks.probes}, checks.subject(agent, self._tap)

    @property
    def plan(self) -> str:
        """What it will spend. Nothing has been sent yet."""
        config = self._subject.agent.config
        where = "the local model" if config.get("local") else config.get("base_url")
        return (
            f"This sends up to {MAX_REQUESTS} requests to {where or 'the endpoint'}, each for "
            f"at most {MAX_OUTPUT_TOKENS:,} output tokens. {self._subject.inputs}"
        )

    def run(self) -> Iterator[Finding]:
        """A finding for each probe, as it ends."""
        failed = None
        for name, probe in self._probes.items():
            found = Finding("skipped", f"It needs {failed}.") if failed else probe(self._subject)
            if name in _VITAL and found.verdict == "fails":
                failed = name
            found.probe = name
            yield found

    @property
    def requests(self) -> int:
        return self._tap.requests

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
