import pytest
from hypothesis import given
from hypothesis import strategies as st

from turnkeep.util.text import lines_of, without_escapes


@pytest.mark.parametrize(
    ("text", "left"),
    [
        ("\x1b]8;;https://example.com\x1b\\link\x1b]8;;\x1b\\", "link"),
        ("a\x9b2Jb\x1bcc\x1b(Bd\x1bP$q\x9ce", "abcde"),
        ("\x1b]never ended\nand the rest\a", "never ended\nand the rest\a"),
    ],
)
def test_escape_sequences_go_and_take_no_text_along(text, left):
    assert without_escapes(text) == left


@given(st.text("\x1b\x9b\x9d\x9c\a[]\\0;m\n"))
def test_what_is_left_cannot_close_up_into_a_sequence(text):
    assert not {"\x1b", "\x9b", "\x9d"} & set(without_escapes(text))


@given(st.text("a\r\n\f\u2028"))
def test_lines_end_only_at_line_ends(text):
    assert [line.encode() for line in lines_of(text)] == text.encode().splitlines(keepends=True)
