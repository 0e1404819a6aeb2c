import pytest
from hypothesis import given
from hypothesis import strategies as st

from turnkeep.util.decoding import NotText, decode

TEXTS = st.text(st.characters(codec="utf-8", exclude_characters="\0\ufeff"))


@given(TEXTS, st.sampled_from(["utf_8", "utf_8_sig", "utf_16"]))
def test_unicode_is_never_taken_for_a_code_page(text, encoding):
    assert decode(text.encode(encoding)) == (text, encoding)


@pytest.mark.parametrize(
    "text", ["José;Zürich\r\n", "é", "“café” for 5 €", "Hämäläinen, São Paulo"]
)
def test_a_western_code_page_is_read_and_named(text):
    decoded = decode(text.encode("cp1252"))
    assert decoded.text == text
    assert "Windows-1252" in decoded.caveat


@pytest.mark.parametrize(
    "data",
    [
        "Иван Петров живёт здесь".encode("cp1251"),
        "これは日本語の文章です。".encode("shift_jis"),
        "这是一个中文句子".encode("gbk"),
        b"\x7fELF\x02\x01\x01\0\0\0",
    ],
)
def test_another_code_page_or_a_binary_is_refused_and_not_garbled(data):
    with pytest.raises(NotText, match="save it as UTF-8"):
        decode(data)
