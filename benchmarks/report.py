"""Figures as Markdown, and their place in docs/performance.md."""

import os
import platform
import re
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

from roster import CLIENTS
from workloads import WORKLOADS

PAGE = Path(__file__).parent.parent / "docs" / "performance.md"
WAYS = ("sync", "async")


class Figure(NamedTuple):
    cpu: float
    peak: int | None = None
    """None if the run was stopped, and `cpu` is the limit."""
    remark: str = ""


def table(heading, rows):
    lines = [heading, ["---", *["--:"] * (len(heading) - 1)], *rows]
    return "\n".join(f"| {' | '.join(line)} |" for line in lines)


def machine():
    processor = platform.machine()
    with suppress(OSError, TypeError):
        processor = re.search(r"model name\s*: (.*)", Path("/proc/cpuinfo").read_text())[1]
    system = f"{platform.system()}, Python {platform.python_version()}"
    return f"Measured on {processor} with {os.cpu_count()} cores, {system}."


def rewrite(section, text):
    start, end = f"<!-- {section} -->", f"<!-- /{section} -->"
    page = PAGE.read_text("utf-8")
    before, after = page[: page.index(start)], page[page.index(end) :]
    PAGE.write_text(f"{before}{start}\n{text}\n{after}", "utf-8")


def comparison(figures, names):
    """`figures` is by client, then by workload."""
    columns = [(name, "cpu") for name in names] + [("crowd", "peak")] * ("crowd" in names)
    titles = [WORKLOADS[n].title if what == "cpu" else "Their peak memory" for n, what in columns]
    ratios = [
        [f"turnkeep, {way}", *(_ratio(figures, way, *column) for column in columns)]
        for way in WAYS
        if f"turnkeep-{way}" in figures
    ]
    rows = [
        [f"{CLIENTS[key].title}, {CLIENTS[key].way}", *(_cell(own[n], what) for n, what in columns)]
        for key, own in figures.items()
    ]
    return "\n\n".join(
        [table(["Best peer ÷ turnkeep", *titles], ratios), table(["CPU, ms", *titles], rows)]
    )


def profile(seconds):
    """`seconds` is by workload, then by owner."""
    owners = sorted(set().union(*seconds.values()), key=str.lower)
    rows = [
        [owner, *(f"{each.get(owner, 0) / sum(each.values()):.0%}" for each in seconds.values())]
        for owner in owners
    ]
    return table(["Share of async turnkeep's CPU", *(WORKLOADS[n].title for n in seconds)], rows)


def start_times(seconds, baseline):
    rows = [
        [f"`{title}`", f"{each * 1000:,.0f}", f"{each / seconds[baseline]:.2f}x"]
        for title, each in seconds.items()
    ]
    return table(["Command", "Wall time, ms", "÷ the SDK's import"], rows)


def _cell(figure, what):
    if what == "peak":
        return f"{figure.peak / 2**20:,.0f} MiB" if figure.peak else "-"
    return f"{'' if figure.peak else 'over '}{figure.cpu * 1000:,.0f} {figure.remark}".strip()


def _ratio(figures, way, name, what):
    """Against the best peer of the same way."""
    ours = figures[f"turnkeep-{way}"][name]
    peers = [
        (getattr(own[name], what), CLIENTS[key].title)
        for key, own in figures.items()
        if (CLIENTS[key].role, CLIENTS[key].way) == ("peer", way) and own[name].peak
    ]
    if not (peers and ours.peak):
        return "-"
    best, title = min(peers)
    return f"**{best / getattr(ours, what):.2f}x** {title}"
