import pytest

from turnkeep.core.overflow import loaded_window, says_too_long, was_cut


@pytest.mark.parametrize(
    "message",
    [
        "prompt is too long: 210000 tokens > 200000 maximum",
        "This model's maximum context length is 4096 tokens.",
        "The decoder prompt (length 9000) is longer than the maximum model length of 8192.",
        "Your request exceeded model token limit: 8192",
        "This model's maximum prompt length is 131072 but the request contains 537812 tokens.",
        "Prompt exceeds max length",
        "The input token count (1196265) exceeds the maximum number of tokens allowed (1048575).",
        "Please reduce the length of the messages or completion.",
        "Input length (9000 tokens) exceeds the maximum allowed length (8186 tokens).",
    ],
)
def test_each_servers_words_for_an_overflow_are_known(message):
    assert says_too_long(message)


def test_another_refusal_is_no_overflow():
    assert not says_too_long("tools.0.name: the string is too long")


def test_prompt_that_fills_the_window_or_falls_short_of_it_was_cut():
    assert was_cut(4096, 0, 4096)
    assert was_cut(3000, 5000, 4096)
    assert not was_cut(3000, 4000, 4096)


@pytest.mark.parametrize(
    ("listing", "window"),
    [
        ({"models": [{"name": "Qwen3:latest", "context_length": 4096}]}, 4096),
        ({"models": [{"name": "qwen3:4b", "context_length": 4096}]}, None),
        ({"models": [{"name": "qwen3"}]}, None),
        ("Not found", None),
    ],
)
def test_window_is_that_of_the_loaded_model(listing, window):
    assert loaded_window(listing, "qwen3") == window
