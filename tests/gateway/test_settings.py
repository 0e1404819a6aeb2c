import pytest

from turnkeep import ConfigError
from turnkeep.gateway.settings import KEY_VARIABLE, UPSTREAM_KEY_VARIABLE, load

URL = "http://127.0.0.1:1/v1"
ONE = f'[gateway.upstreams.default]\nurl = "{URL}"\n'


def test_defaults_are_safe():
    first, second = load({"upstream": URL}), load({"upstream": URL})

    assert (first.options.host, first.options.tolerate) == ("127.0.0.1", False)
    assert first.is_key_generated and first.keys["default"] != second.keys["default"]
    assert first.keys["default"].reveal() not in repr(first)


def test_flag_beats_file_beats_variable(configure, monkeypatch):
    monkeypatch.setenv(KEY_VARIABLE, "from-variable")
    assert load({"upstream": URL}).keys["default"].reveal() == "from-variable"

    configure(f'\ufeff[gateway]\r\nkey = "from-file"\r\nport = 1\r\ntolerate = true\r\n{ONE}')
    from_file, from_flags = load({"port": None}), load({"key": "from-flag", "tolerate": False})

    assert (from_file.keys["default"].reveal(), from_file.options.port) == ("from-file", 1)
    assert (from_flags.keys["default"].reveal(), from_flags.options.tolerate) == (
        "from-flag",
        False,
    )


def test_upstream_key_goes_only_to_the_url_it_was_given_with(configure, monkeypatch):
    configure(f'{ONE}key = "for-the-file"')
    assert load({"upstream": "http://127.0.0.1:2/v1"}).default.key is None

    configure(ONE)
    monkeypatch.setenv(UPSTREAM_KEY_VARIABLE, "for-the-flag")
    assert load({}).default.key is None
    assert load({"upstream": URL}).default.key.reveal() == "for-the-flag"


@pytest.mark.parametrize(
    ("text", "words"),
    [
        ("", "There is no upstream"),
        ("[Gateway]", r"write \[gateway\]"),
        (f'{ONE}proxy = "me:sk-secret@localhost:1"', "write the proxy like"),
        ("gateway = 1", "expected a table"),
        (f"[gateway]\ntolerant = true\n{ONE}", "Did you mean 'tolerate'"),
        (f"[gateway]\nport = 70000\n{ONE}", "`port`"),
        (f'[gateway]\nvendor = "a b"\n{ONE}', "`vendor`"),
        (f'[gateway]\nkey = ""\n{ONE}', "not empty"),
        (f'{ONE}key_env = "sk-secret"', "is not set"),
        (f'{ONE}headers = {{ a = "sk-secret\\n" }}', "one line of ASCII"),
        (f'{ONE}headers = {{ Content-Length = "1" }}', "not a header that can be set"),
        (f'{ONE}[gateway.keys]\na = "sk-secret"\nb = "sk-secret"', "the same key"),
        (f'{ONE}[gateway.keys]\na = {{ env = "sk-secret" }}', "key_env"),
        (f"{ONE}[gateway.models.a]\nextra_body = {{ stream = true }}", "sets stream itself"),
        (f'[gateway.upstreams]\nu = "{URL}"\n[gateway.models.a]\nfallbacks = ["b"]', "no model's"),
        (f'{ONE}api_key = "sk-secret"', "no setting 'api_key'"),
        (f'{ONE}reasoning_field = "other"', "`reasoning_field`"),
        (f'{ONE}[gateway.models]\na = {{ upstream = "defalt" }}', "Did you mean 'default'"),
        (f'{ONE}[gateway.models]\nqwen2.5 = "q"', "needs quotes"),
        (f'{ONE}[gateway.models.qwen2.5]\nmodel = "q"', "needs quotes"),
        (f'[gateway.upstreams]\na = "{URL}"\nb = "{URL}"', "several upstreams"),
        ('[gateway.upstreams]\na = "localhost:1/v1"', "write the URL like"),
        ('[gateway.upstreams]\na = "http://localhost:1"', "usually in /v1"),
        ('[gateway.upstreams]\na = "http://me:sk-secret@localhost:1/v1"', "no user, password"),
    ],
)
def test_mistake_in_the_file_is_named_and_shows_no_secret(configure, text, words):
    configure(text)

    with pytest.raises(ConfigError, match=words) as caught:
        load({})

    assert "sk-secret" not in str(caught.value)
