"""A shell command as rules see it: the simple commands in it whose every word is known."""

import re
import shlex
from collections.abc import Iterator
from functools import cache
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from tree_sitter import Language, Node

Words = list[str]

_MAX_CHARACTERS = 20_000
_JOINERS = {"program", "list", "pipeline", "subshell", "negated_command"}
_PUNCTUATION = {"&&", "||", "|", "|&", ";", "&", "!", "(", ")", "comment"}
_LITERALS = {"command_name", "word", "number", "raw_string", "string", "string_content"}
_HARMLESS_REDIRECT = re.compile(rb"\d?>&[12]|(\d|&)?>>? ?/dev/null|< ?/dev/null")
# The grammar takes these for spaces, where bash does not.
_MISREAD = re.compile(r"[^\S \t\n]|[\x00-\x08\ufeff\u200b\u2060]|\\\n|(^|\s)\\\s")
_RUNS_ITS_ARGUMENTS = re.compile(
    r"(ba|da|z|k|fi)?sh|\.|source|eval|exec|command|builtin|env|sudo|doas|su|time|timeout|nice"
    r"|nohup|setsid|stdbuf|xargs|watch|parallel|trap|alias|coproc|busybox|flock|ssh"
)
_HAS_SUBCOMMANDS = re.compile(
    r"git|gh|hg|jj|npm|npx|pnpm|yarn|bun|deno|uv|uvx|pip3?|poetry|pdm|hatch|conda|cargo|go|dotnet"
    r"|docker|podman|kubectl|helm|terraform|aws|gcloud|az|apt|apt-get|brew|make|just|mvn|gradle"
    r"|bundle|rake|mix|swift|systemctl|python[\d.]*|node|ruby|perl|php"
)
_DESTROYS = {"rm", "dd", "mv", "chmod", "chown", "kill", "find", "curl", "wget"}


@cache
def _grammar() -> "Language":
    import tree_sitter_bash
    from tree_sitter import Language

    return Language(tree_sitter_bash.language())


def parts(command: str) -> list[Words | None]:
    """None stands for a part that is not understood, such as one with a substitution."""
    from tree_sitter import Parser

    if len(command) > _MAX_CHARACTERS or _MISREAD.search(command):
        return [None]
    root = Parser(_grammar()).parse(command.encode(errors="replace")).root_node
    try:
        return [None] if root.has_error else [*_parts(root)] or [None]
    except (RecursionError, ValueError):
        return [None]


def _parts(node: "Node") -> Iterator[Words | None]:
    if node.type in _JOINERS:
        for child in node.children:
            if child.type not in _PUNCTUATION:
                yield from _parts(child)
    elif node.type == "redirected_statement" and (body := node.child_by_field_name("body")):
        found = [*_parts(body)]
        if not all(_HARMLESS_REDIRECT.fullmatch(c.text or b"") for c in node.children if c != body):
            found[-1:] = [None]
        yield from found
    elif node.type == "command" and all(map(_is_literal, node.children)):
        text = (node.text or b"").decode()
        words = shlex.split(text)
        breaks = text.count("\n") - sum(word.count("\n") for word in words)
        is_sure = len(words) == node.child_count and not breaks
        yield words if is_sure and not re.search(r"[*?\[=]", words[0]) else None
    else:
        yield None


def _is_literal(node: "Node") -> bool:
    if node.type == "word" and re.search(rb"[{}$`]", node.text or b""):
        return False
    is_known = node.type in _LITERALS or node.type in ("concatenation", '"')
    return is_known and all(map(_is_literal, node.children))


def program(words: Words) -> str:
    return words[0].rpartition("/")[2]


def hides_a_command(words: Words) -> bool:
    is_find = program(words) == "find" and any(w.startswith(("-exec", "-ok")) for w in words)
    return is_find or bool(_RUNS_ITS_ARGUMENTS.fullmatch(program(words)))


def pattern_for(words: Words) -> str | None:
    """What to offer as a rule: the command's kind, or where that could do anything, just itself."""
    kept = 1
    if _HAS_SUBCOMMANDS.fullmatch(program(words)):
        kept = 3 if words[1:2] in (["run"], ["exec"], ["-m"], ["compose"]) else 2
    last = words[:kept][-1:]
    is_open_ended = kept > len(words) or last[0].startswith("-") or hides_a_command(last)
    is_exact = is_open_ended or hides_a_command(words) or program(words) in _DESTROYS
    text = shlex.join(words if is_exact else words[:kept])
    if "*" in text or not text.isprintable():
        return None
    return text if is_exact else f"{text} *"
