"""The request's `input`: one pure function of the history, the endpoint and the amendments."""

import hashlib
from collections.abc import Iterator

from openai_plugins import convert
from openai_plugins.endpoint import signer_of
from openai_plugins.models import is_openais
from turnkeep.core import parts
from turnkeep.core.history import Entry
from turnkeep.core.messages import Native, as_text
from turnkeep.core.plugins import RequestState
from turnkeep.core.records import LEFT_OUT, NOT_RUN, summary_prompt
from turnkeep.util.jsonio import Json, dumps

_MAX_CALL_ID = 64


def in_force(state: RequestState, kind: str) -> list[Json]:
    """The amendments of one type that this endpoint's refusals led to."""
    signer = signer_of(state["config"])
    return [a for a in state["amendments"] if a["type"] == kind and a.get("signer") == signer]


def amended(state: RequestState, kind: str) -> set[str]:
    return {entry_id for each in in_force(state, kind) for entry_id in each["entries"]}


def unsummarized(state: RequestState) -> tuple[Json | None, list[Entry]]:
    """The summary in force, and the entries after it."""
    history = state["history"]
    summary = next((a for a in reversed(state["amendments"]) if a["type"] == "summary"), None)
    return summary, history.entries[history.position(summary["through"]) + 1 if summary else 0 :]


class Outgoing:
    def __init__(self, state: RequestState) -> None:
        self._state, self._signer = state, signer_of(state["config"])
        self._takes_any_arguments = is_openais(state["model"]["id"])
        self._plain, self._left_out = amended(state, "plain_reply"), amended(state, "leave_out")
        self._without_media = amended(state, "withhold_media")

    def items(self) -> list[Native]:
        summary, entries = unsummarized(self._state)
        results = {each.meta["call_id"]: each for each in entries if each.kind == "result"}
        items: list[Native] = []
        if summary:
            for entry in self._state["history"].entries:
                if entry.kind == "prompt":
                    break
                items += self._message(entry) if entry.kind == "system" else ()
            items.append({"role": "user", "content": summary_prompt(summary)})
        for entry in entries:
            if entry.kind in ("prompt", "nudge", "system"):
                items += self._message(entry)
            elif entry.kind == "reply" and not entry.meta.get("discarded"):
                items += self._round(entry, results)
        return items

    def _message(self, entry: Entry) -> list[Native]:
        content = self._content(entry)
        return [{"role": entry.message["role"], "content": content}] if content else []

    def _round(self, reply: Entry, results: dict[str, Entry]) -> list[Native]:
        """The reply's items, and then a result for each call, in the order of the calls."""
        meta, call_ids = reply.meta, iter(reply.meta.get("call_ids", ()))
        is_own = meta["origin"].get("signer") == self._signer and reply.id not in self._plain
        items: list[Native] = []
        outputs: list[Native] = []
        for item in reply.message["content"]:
            if item["type"] == "function_call":
                call_id = next(call_ids)
                sent_id = call_id if is_own else _short(call_id)
                if is_own:
                    call = item | {"call_id": sent_id}
                else:
                    call = {"type": "function_call", "call_id": sent_id, "name": item["name"]}
                    call["arguments"] = item["arguments"]
                # Other servers parse them for their templates, and fail on what they wrote.
                if not self._takes_any_arguments and convert.arguments_of(item, {}, 0) is None:
                    repaired = convert.arguments_of(item, meta, len(outputs))
                    call["arguments"] = dumps(repaired or {}).decode()
                items.append(call)
                output = self._output(results.get(call_id))
                outputs.append({"type": "function_call_output", "call_id": sent_id, **output})
            elif is_own:
                items.append(item)
            elif item["type"] == "message" and (text := convert.text_of(item)):
                phase = {"phase": item["phase"]} if item.get("phase") else {}
                items.append({"type": "message", "role": "assistant", "content": text, **phase})
        while items and items[-1].get("type") == "reasoning":
            items.pop()  # The API refuses reasoning that led to nothing.
        return items + outputs

    def _output(self, result: Entry | None) -> Json:
        if result is None:
            return {"output": f"Error: {NOT_RUN}"}
        content = self._content(result)
        if result.message.get("is_error") and isinstance(content, str):
            content = f"Error: {content}"  # The API has no other way to say so.
        return {"output": content}

    def _content(self, entry: Entry) -> str | list[Native]:
        """Text goes as one string, which every server takes."""
        if entry.id in self._left_out:
            return LEFT_OUT
        if isinstance(content := entry.message["content"], str):
            return content
        wired = [*self._parts(content, entry.id in self._without_media)]
        if all(part["type"] == "input_text" for part in wired):
            return "\n\n".join(part["text"] for part in wired)
        return wired

    def _parts(self, content: list[Native], without_media: bool) -> Iterator[Native]:
        for part in content:
            kind, source = part["type"], part.get("source") if parts.is_media(part) else {}
            if source and source.get("type") in ("text", "content"):
                text = as_text(source.get("data") or source.get("content") or "")
                name = dumps(part.get("title") or "").decode()
                yield _text(f"<document name={name}>\n{text}\n</document>")
            elif not source and kind not in ("input_image", "input_file"):
                yield _text(as_text([part]))
            elif without_media or (source and source.get("type") not in ("base64", "url")):
                yield _text(f"[{kind.removeprefix('input_')} removed]")
            else:
                yield _media(part) if source else part


def _text(text: str) -> Native:
    return {"type": "input_text", "text": text}


def _media(part: Native) -> Native:
    source = part["source"]
    url = source.get("url") or f"data:{source.get('media_type')};base64,{source.get('data')}"
    if part["type"] == "image":
        return {"type": "input_image", "image_url": url, "detail": "auto"}
    if source["type"] == "url":
        return {"type": "input_file", "file_url": url}
    name = str(part.get("title") or "document")  # The API goes by its ending.
    name += "" if name.lower().endswith(".pdf") else ".pdf"
    return {"type": "input_file", "filename": name, "file_data": url}


def _short(call_id: str) -> str:
    if len(call_id) <= _MAX_CALL_ID:
        return call_id
    return f"call_{hashlib.sha256(call_id.encode()).hexdigest()[:32]}"
