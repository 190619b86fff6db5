import random
import unicodedata

import pytest

from tui.text import byte_size, clean, counted, duration, location, number


@pytest.mark.parametrize(
    ("text", "cleaned"),
    [
        ("heads[cls].weight [/bold] é 重み", "heads[cls].weight [/bold] é 重み"),
        ("\x1b[31mred\x1b[0m", "red"),
        ("\x1b]52;c;Y2xpcGJvYXJk\x07a", "a"),
        ("a\n::error::forged", "a\\n::error::forged"),
        ("\x1b\x1b[m[2J", "\\x1b[2J"),
        ("\x9b2J\x00", "\\x9b2J\\x00"),
        ("a\u202eb\udcff", "a\\u202eb\\udcff"),
        ("a\tb", "a   b"),
    ],
)
def test_clean(text, cleaned):
    assert clean(text) == cleaned


def test_several_lines_keep_their_breaks_and_a_redrawn_one_its_last_state():
    assert clean("a\r\n\r10%\r100%\r\nb\x07", multiline=True) == "a\n100%\nb\\x07"


def test_no_mixture_leaves_a_control_character_or_a_second_line():
    draw = random.Random(0)
    pieces = [*map(chr, range(160)), *"\u2028\u2029\ud800\uffff", *["\x1b[", "\x1b]", "m"] * 20]
    for _ in range(2000):
        text = clean("".join(draw.choices(pieces, k=12)))
        assert len(text.splitlines()) <= 1 and clean(text) == text
        assert not {unicodedata.category(c) for c in text} & {"Cc", "Cs", "Cn"}


def test_numbers():
    values = [0.04123, 212.4, 999.9, 12345.6, 0.0041, -1e30, 9.999e-5, 0.0, None]
    expected = ["0.0412", "212", "999.9", "12346", "4.1e-3", "-1e30", "1e-4", "0", "–"]
    assert [number(value) for value in values] == expected
    assert [number(float(text)) for text in ("nan", "inf", "-inf")] == ["NaN", "Inf", "-Inf"]
    assert number(0.83, estimated=True) == "~0.83"


def test_sizes_times_counts_and_places():
    assert [byte_size(n) for n in (0, 425984, 5 * 2**28)] == ["0 B", "416 KiB", "1.25 GiB"]
    assert [duration(s) for s in (0.0047, 12.34, 245, 12000)] == [
        "4.7 ms",
        "12.3 s",
        "4m 05s",
        "3h 20m",
    ]
    assert (counted(1, "error"), counted(1200, "step")) == ("1 error", "1,200 steps")
    assert [location("/a/bc/d.py", 3, cwd) for cwd in ("/a", "/a/b")] == [
        "bc/d.py:3",
        "/a/bc/d.py:3",
    ]
