"""The rules by which the Messages API answers 400, in its own words where those are known."""

import re
from collections.abc import Collection, Iterable
from itertools import chain

from turnkeep.testing.rules.fields import field_problems, tool_problems
from turnkeep.testing.rules.headers import CURRENT_VERSION, beta_problems, version_problems
from turnkeep.testing.rules.media import media_problems
from turnkeep.testing.rules.messages import doubtful_problems, message_problems
from turnkeep.testing.rules.models import rules_for
from turnkeep.testing.rules.options import option_problems
from turnkeep.testing.rules.platforms import CLOUDS, cloud_problems, deepseek_problems
from turnkeep.testing.rules.schemas import schema_problems
from turnkeep.util.jsonio import Json


class Refusal(Exception):
    """A request that the API would answer with a 400."""


def check_request(
    body: Json,
    *,
    version: str = CURRENT_VERSION,
    betas: Collection[str] | None = (),
    cautious: bool = False,
    profile: str = "anthropic",
) -> None:
    """Raise Refusal if the API would. With `betas=None`, any beta is taken to be on.

    `cautious` also refuses two things that the API has been seen both to take and to refuse: a
    text block of whitespace beside other blocks, and a call id that an earlier turn used.
    `profile` names a cloud, for its rules as well, or `deepseek`, for its rule alone.
    """
    try:
        if profile == "deepseek":
            problems: Iterable[str] = deepseek_problems(body)
        else:
            rules = rules_for(body["model"])
            problems = chain(
                field_problems(body),
                message_problems(body, rules),
                tool_problems(body),
                cloud_problems(body, betas or (), profile) if profile in CLOUDS else (),
                schema_problems(body),
                option_problems(body, rules, betas),
                media_problems(body),
                version_problems(body, version),
                () if betas is None else beta_problems(body, betas),
                doubtful_problems(body) if cautious else (),
            )
        for problem in problems:
            raise Refusal(renumbered(problem, body))
    except (KeyError, TypeError, AttributeError, IndexError) as error:
        raise Refusal(f"Field required, or of another type: {error!r}") from None


def renumbered(problem: str, body: Json) -> str:
    """The API counts a system message with the one before it."""

    def counted(found: re.Match[str]) -> str:
        earlier = body["messages"][1 : int(found[1]) + 1]
        return f"messages.{int(found[1]) - sum(each['role'] == 'system' for each in earlier)}"

    return re.sub(r"^messages\.(\d+)", counted, problem)
