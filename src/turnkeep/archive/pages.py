"""A conversation as a page. Nothing that a user, a model or a tool wrote can run or load."""

import re
from collections.abc import Iterable
from html import escape

from turnkeep.archive.transcript import Part, heading, parts
from turnkeep.core.messages import Message

# HTML, an image (which a viewer fetches), or a link to anything but the web.
_ACTIVE_MARKDOWN = re.compile(r"<[a-zA-Z/!?]|!\[|\][(:](?!\s*https?://)")
_FOLDED = {"reasoning": "Reasoning", "result": "Result"}
_STYLE = """
:root { color-scheme: light dark; font: 16px/1.55 system-ui, sans-serif }
body { max-width: 46rem; margin: 2rem auto; padding: 0 1rem }
h1 { font-size: 1.4rem; overflow-wrap: anywhere }
h2, summary, footer { font-size: .8rem; font-weight: 600; margin: 0; opacity: .65 }
summary { cursor: pointer }
section { margin: 1rem 0; padding: .7rem 1rem; border: 1px solid #8884; border-radius: .5rem }
section.user { background: #48f1 }
section div { margin-top: .4rem; white-space: pre-wrap; overflow-wrap: anywhere }
.call, .result, .attachment { font: .85rem/1.45 ui-monospace, monospace }
.reasoning { font-style: italic; opacity: .8 }
.error { color: #d33 }
"""


def markdown(title: str, messages: Iterable[Message], footer: str) -> str:
    blocks = [f"# {_literal(title)}"]
    for message in messages:
        blocks += f"## {_literal(heading(message))}", *map(_markdown_part, parts(message))
    return "\n\n".join([*blocks, "---", footer]) + "\n"


def _literal(line: str) -> str:
    return re.sub(r"[\\`*\[\]<>&#~|]|\b_|_\b", r"\\\g<0>", line)


def _markdown_part(part: Part) -> str:
    """In a quote, an open fence ends with its message, and no heading can pass for ours."""
    text = part.text.replace("\r\n", "\n")
    if part.kind not in ("text", "reasoning") or _ACTIVE_MARKDOWN.search(text):
        fence = "`" * max([3, *(len(run) + 1 for run in re.findall("`+", text))])
        text = f"{fence}\n{text}\n{fence}"
    if part.kind == "reasoning":
        text = f"*Reasoning*\n\n{text}"
    return "> " + text.replace("\n", "\n> ")


def html(title: str, messages: Iterable[Message], footer: str) -> str:
    sections = "\n".join(
        f'<section class="{escape(message["role"])}"><h2>{escape(heading(message))}</h2>\n'
        f"{''.join(map(_html_part, parts(message)))}</section>"
        for message in messages
    )
    return f"""<!doctype html>
<html>
<head>
<meta charset="utf-8">
<meta http-equiv="Content-Security-Policy" content="default-src 'none'; style-src 'unsafe-inline'">
<meta name="viewport" content="width=device-width, initial-scale=1">
<title>{escape(title)}</title>
<style>{_STYLE}</style>
</head>
<body>
<h1>{escape(title)}</h1>
{sections}
<footer>{escape(footer)}</footer>
</body>
</html>
"""


def _html_part(part: Part) -> str:
    shown = f'<div class="{part.kind}" dir="auto">{escape(part.text)}</div>\n'
    if label := _FOLDED.get(part.kind):
        return f"<details><summary>{label}</summary>{shown}</details>\n"
    return shown
