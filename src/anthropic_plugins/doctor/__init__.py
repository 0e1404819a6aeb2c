"""What `turnkeep doctor` tries on this protocol, in an order in which each builds on the last."""

from functools import partial

from anthropic_plugins.doctor import bank, basics, thinking, tools
from anthropic_plugins.doctor.subject import MessagesSubject
from turnkeep.doctor.checkup import Checks, Probe

_PROBES: dict[str, Probe] = {
    "discovery": basics.discovery,
    "streaming": basics.streaming,
    "usage": basics.usage,
    "thinking": thinking.thinking,
    "signatures": thinking.signatures,
    "tools": tools.tools,
    "bank": bank.bank,
    "bank, interrupted": partial(bank.bank, interrupted=True),
    "effort": thinking.effort,
    "caching": basics.caching,
}
CHECKS = Checks(_PROBES, MessagesSubject)
