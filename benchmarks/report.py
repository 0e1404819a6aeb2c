"""Markdown tables, and their places in the pages."""

import os
import platform
import re
from contextlib import suppress
from pathlib import Path

ROOT = Path(__file__).parent.parent
RESULTS = ROOT / "benchmarks" / "results.md"


def table(heading, rows):
    lines = [heading, ["---", *["--:"] * (len(heading) - 1)], *rows]
    return "\n".join(f"| {' | '.join(line)} |" for line in lines)


def figure(value):
    return f"{value:.1f}" if value < 9.95 else f"{value:,.0f}"


def machine(loads):
    processor = platform.machine()
    with suppress(OSError, TypeError):
        processor = re.search(r"model name\s*: (.*)", Path("/proc/cpuinfo").read_text())[1]
    system = f"{platform.system()}, Python {platform.python_version()}"
    load = " to ".join(dict.fromkeys(f"{each(loads):.0f}" for each in (min, max)))
    return f"Measured on {processor} with {os.cpu_count()} cores, {system}, load average {load}."


def rewrite(file, section, text):
    start, end = f"<!-- {section} -->", f"<!-- /{section} -->"
    page = file.read_text("utf-8")
    before, after = page[: page.index(start)], page[page.index(end) :]
    file.write_text(f"{before}{start}\n{text}\n{after}", "utf-8")
