"""The rules by which the Messages API answers 400, in its own words where those are known."""

from collections.abc import Collection
from itertools import chain

from turnkeep.core.jsonio import Json
from turnkeep.testing.rules.fields import field_problems, tool_problems
from turnkeep.testing.rules.headers import CURRENT_VERSION, beta_problems, version_problems
from turnkeep.testing.rules.media import media_problems
from turnkeep.testing.rules.messages import doubtful_problems, message_problems
from turnkeep.testing.rules.models import rules_for
from turnkeep.testing.rules.options import option_problems


class Refusal(Exception):
    """A request that the API would answer with a 400."""


def check_request(
    body: Json,
    *,
    version: str = CURRENT_VERSION,
    betas: Collection[str] | None = (),
    cautious: bool = False,
) -> None:
    """Raise Refusal if the API would. With `betas=None`, any beta is taken to be on.

    `cautious` also refuses two things that the API has been seen both to take and to refuse: a
    text block of whitespace beside other blocks, and a call id that an earlier turn used.
    """
    try:
        rules = rules_for(body["model"])
        for problem in chain(
            field_problems(body),
            message_problems(body, rules),
            tool_problems(body),
            option_problems(body, rules),
            media_problems(body),
            version_problems(body, version),
            () if betas is None else beta_problems(body, betas),
            doubtful_problems(body) if cautious else (),
        ):
            raise Refusal(problem)
    except (KeyError, TypeError, AttributeError, IndexError) as error:
        raise Refusal(f"Field required, or of another type: {error!r}") from None
