"""What is known of a model: from its name if it is OpenAI's, and from the endpoint's list."""

import re
from dataclasses import replace

from openai_plugins.endpoint import Endpoint, is_official
from turnkeep.core import prices
from turnkeep.core.errors import ProtocolError, ProviderError
from turnkeep.core.overflow import loaded_window
from turnkeep.core.plugins import Model
from turnkeep.core.secrets import redact_content
from turnkeep.core.usage import as_count
from turnkeep.util.jsonio import as_mapping, clean, mappings_in

DEFAULT_MODEL = "gpt-5.6"

_OPENAIS = re.compile(r"(ft:)?(gpt-\d|o\d|chatgpt-|codex-|computer-use)")
_REASONS = re.compile(r"(ft:)?(gpt-([5-9]|\d\d)(?!.*-chat)|o\d|codex-)")
_NO_SCHEMAS = re.compile(r"gpt-(3|4(-|$)|4o-2024-05)|o1-(mini|preview)")
_NO_TEXT = re.compile(r"audio|realtime|transcribe|tts|image|search|instruct")
# Of a window of this size, the rest is set aside for the reply.
_INPUT_LIMITS = {400_000: 272_000}
_ASK_SECONDS = 2.0


def is_openais(model: str) -> bool:
    """Wherever it is served, as behind a proxy, it has OpenAI's features and list price."""
    return _OPENAIS.match(model) is not None


def describe(model: str, window: int | None = None) -> Model:
    tags = ["images", "documents"] if is_openais(model) else []
    tags += ["structured_outputs"] if tags and not _NO_SCHEMAS.match(model) else []
    tags += ["reasoning_controls"] if _REASONS.match(model) else []
    return {"id": model, "display_name": model, "max_input_tokens": window, "tags": tags}


async def describe_openais(model: str) -> Model:
    """OpenAI's own list of models tells nothing of them, but the list of prices has windows."""
    await prices.load_list("openai", model)
    window = prices.listed_window("openai", model)
    return describe(model, window and _INPUT_LIMITS.get(window, window))


async def fetch(endpoint: Endpoint, timeout: float) -> list[Model]:
    from openai_plugins import transport

    page = redact_content(
        clean(await transport.get_json(endpoint, "/models", timeout)), endpoint.secrets
    )
    if "data" not in as_mapping(page):
        raise ProtocolError("Its answer is not a list of models.")
    found = []
    for each in mappings_in(page["data"]):
        if not isinstance(name := each.get("id"), str):
            continue
        if is_openais(name) and not _NO_TEXT.search(name):
            found.append(await describe_openais(name))
        elif not is_official(endpoint.base_url):
            # As llama-server, vLLM and OpenRouter tell it.
            told = as_mapping(each.get("meta")) | each
            windows = map(told.get, ("n_ctx", "max_model_len", "context_length"))
            model = describe(name, next(filter(None, map(as_count, windows)), None))
            found.append(model | {"on_ollama": each.get("owned_by") == "library"})
    return sorted(found, key=lambda model: model["id"])


async def ollamas_window(endpoint: Endpoint, model: str) -> int | None:
    """It is chosen when the model is loaded, so it can be asked only after a request."""
    from openai_plugins import transport

    root = replace(endpoint, base_url=endpoint.base_url.removesuffix("/v1"))
    try:
        return loaded_window(await transport.get_json(root, "/api/ps", _ASK_SECONDS), model)
    except ProviderError:
        return None
