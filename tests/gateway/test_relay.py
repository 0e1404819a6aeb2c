"""A model's window, its settings and its fallbacks."""

import json

import pytest
from gateway.rig import DROP, Upstream, assistant, delta, finish, named, user, whole

WINDOW = 32768
OLLAMA = {"models": [{"name": "scripted:latest", "context_length": 4096}]}


@pytest.fixture
def vllm(upstream):
    """It counts a token for two bytes, which is far more than the gateway expects."""

    def check(body):
        prompt, wanted = len(json.dumps(body["messages"])) // 2, body.get("max_tokens", 0)
        if prompt + wanted <= WINDOW:
            return upstream.usual
        words = (
            f"This model's maximum context length is {WINDOW} tokens. However, you requested "
            f"{wanted} output tokens and your prompt contains at least {WINDOW + 1 - wanted} "
            "input tokens."
        )
        return whole({"error": {"message": words}}, 400)

    upstream.scripts.extend([check] * 9)
    return upstream


@pytest.mark.parametrize(
    "listed",
    [
        {"max_model_len": WINDOW},
        {"context_length": WINDOW},
        {"max_context_length": WINDOW},
        {"meta": {"n_ctx": WINDOW}},
    ],
)
def test_max_tokens_is_capped_to_the_window_that_is_listed(start, upstream, listed):
    upstream.lists(**listed)
    gateway = start(upstream=upstream.url)

    responses = [gateway.post(max_tokens=128_000, messages=[user("word " * 700)]) for _ in range(2)]

    assert WINDOW - 1100 < upstream.bodies[0]["max_tokens"] < WINDOW - 700
    assert named(responses[0]) == {"max_tokens"} and upstream.looked_up == ["/v1/models"]


@pytest.mark.parametrize("is_listed", [True, False])
def test_only_a_prompt_that_is_too_long_is_called_so(start, vllm, streaming, is_listed):
    vllm.lists(max_model_len=WINDOW if is_listed else None)
    gateway = start(upstream=vllm.url)

    fitting = gateway.message(streaming, max_tokens=20_000, messages=[user("x" * 60_000)])
    refusal = gateway.refusal(max_tokens=20_000, messages=[user("x" * 70_000)], stream=streaming)

    assert fitting.stop_reason == "end_turn" and refusal.startswith("prompt is too long")


@pytest.mark.parametrize(("counted", "is_cut"), [(4096, True), (900, True), (4090, False)])
def test_cut_by_an_ollama_that_cannot_be_asked_ahead_is_an_error(start, upstream, counted, is_cut):
    def load(_):
        upstream.pages["/api/ps"] = OLLAMA
        return whole(finish() | {"usage": {"prompt_tokens": counted}})

    upstream.pages["/api/ps"] = {"models": []}
    upstream.scripts.append(load)

    response = start(upstream=upstream.url).post(
        messages=[user("word " * 4200), assistant("So."), user("Hi")]
    )

    assert ("prompt is too long" in response.text) == is_cut


@pytest.mark.parametrize(
    ("path", "page"),
    [
        ("/api/ps", OLLAMA),
        ("/api/v0/models", {"data": [{"id": "scripted", "loaded_context_length": 4096}]}),
    ],
)
def test_alias_shows_the_window_of_its_loaded_model(configure, start, upstream, path, page):
    configure('[gateway.models]\nfast = { model = "scripted", max_tokens = 99 }')
    upstream.lists()
    upstream.pages[path] = page

    listed = start(upstream=upstream.url).sdk.models.list()

    assert [(m.max_input_tokens, m.max_tokens) for m in listed] == [(4096, 99), (4096, None)]


@pytest.fixture
def paired(configure, start, upstream):
    with Upstream() as spare:
        configure(f"""
            [gateway.upstreams]
            default = {{ url = "{upstream.url}", headers = {{ X-Team = "secret-team-1" }} }}
            spare = "{spare.url}"
            [gateway.models]
            second = {{ upstream = "spare" }}
            [gateway.models.scripted]
            max_tokens = 100
            extra_body = {{ seed = 1, chat_template_kwargs = {{ a = 1 }} }}
            fallbacks = ["second"]
        """)
        yield start(), spare


@pytest.mark.parametrize("failure", [429, 500, 503, DROP, {"error": {"code": 502}}])
def test_outage_before_any_output_goes_to_the_fallback(paired, upstream, streaming, failure):
    gateway, spare = paired
    upstream.answer({}, failure) if isinstance(failure, int) else upstream.stream(failure)

    message = gateway.message(streaming)

    first, second = upstream.bodies[0], spare.bodies[0]
    assert (message.model, message.content[0].text) == ("scripted", "Hello.")
    assert (first["max_tokens"], first["seed"], upstream.heads[0][1]["x-team"]) == (
        100,
        1,
        "secret-team-1",
    )
    assert (second["model"], second["max_tokens"], second.get("seed")) == ("second", 256, None)
    assert "x-team" not in spare.heads[0][1]


def test_no_fallback_after_output_or_for_a_bad_request(paired, upstream):
    gateway, spare = paired
    upstream.stream(delta(content="So"), DROP)
    upstream.answer({"error": "No such team as secret-team-1"}, 400)

    assert gateway.events()[-1]["type"] == "error"
    assert gateway.refusal().endswith("No such team as [redacted]")
    assert spare.bodies == []


def test_ordinary_reply_keeps_nothing_of_the_attempt_that_broke(paired, upstream):
    upstream.stream(delta(content="So"), DROP)

    assert [block.text for block in paired[0].message(False).content] == ["Hello."]
