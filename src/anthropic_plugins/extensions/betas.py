"""Asking for a beta, whose name ends in the date of its edition."""

from turnkeep.core.plugins import Request


def want_beta(request: Request, beta: str) -> None:
    """Add the beta, unless the user has named another edition of it."""
    family = beta.rstrip("0123456789-")
    if not any(each.rstrip("0123456789-") == family for each in request["betas"]):
        request["betas"].append(beta)
