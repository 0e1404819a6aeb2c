"""What `turnkeep doctor` tries on this protocol, in an order in which each builds on the last."""

from functools import partial

from anthropic_plugins.doctor import bank, quirks
from anthropic_plugins.doctor.subject import MessagesSubject
from turnkeep.doctor.checkup import Checks, Probe

_PROBES: dict[str, Probe] = {
    "discovery": quirks.discovery,
    "streaming": quirks.streaming,
    "usage": quirks.usage,
    "thinking": quirks.thinking,
    "signatures": quirks.signatures,
    "tools": quirks.tools,
    "bank": bank.bank,
    "bank, interrupted": partial(bank.bank, interrupted=True),
    "effort": quirks.effort,
    "caching": quirks.caching,
}
CHECKS = Checks(_PROBES, MessagesSubject)
