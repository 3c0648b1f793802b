"""Strategies for the forms in which people save one and the same file."""

import codecs

from hypothesis import HealthCheck, settings
from hypothesis import strategies as st

# Each example overwrites its file, so sharing `tmp_path` among them is safe.
seeded = settings(
    derandomize=True,
    database=None,
    deadline=None,
    max_examples=60,
    suppress_health_check=[HealthCheck.function_scoped_fixture, HealthCheck.too_slow],
)

ENCODINGS = [
    (b"", "utf-8"),
    (codecs.BOM_UTF8, "utf-8"),
    (codecs.BOM_UTF16_LE, "utf-16-le"),
    (codecs.BOM_UTF16_BE, "utf-16-be"),
    (codecs.BOM_UTF32_LE, "utf-32-le"),
    (b"", "utf-16-le"),
    (b"", "utf-16-be"),
    (b"", "cp1252"),
]
letter_cases = st.sampled_from([str, str.lower, str.upper, str.title])


@st.composite
def saved(draw, lines):
    """The lines as bytes, in some encoding and with some line end."""
    mark, encoding = draw(st.sampled_from(ENCODINGS))
    end = draw(st.sampled_from(["\n", "\r\n", "\r"]))
    return mark + (end.join(lines) + draw(st.sampled_from(["", end]))).encode(encoding)


@st.composite
def with_filler(draw, lines):
    """The lines with comments and blank lines among them."""
    filler = st.lists(st.sampled_from(["", "  ", "\t", "# café, 8", '  # a "quote']), max_size=2)
    return [each for line in lines for each in [*draw(filler), line]]


@st.composite
def untidy_table(draw, rows):
    """The rows as bytes, with some delimiter, quotes, spaces, comments and letter case."""
    delimiter = draw(st.sampled_from([",", ", ", " , ", ";", "\t", ",\t"]))
    quote = draw(st.sampled_from(["", '"', "'"]))
    recase = draw(letter_cases)
    ends = st.sampled_from(["", " ", delimiter * 2, "  # why; and, why not"])
    lines = [
        draw(st.sampled_from(["", "  "]))
        + delimiter.join(f"{quote}{recase(cell)}{quote}" for cell in row)
        + draw(ends)
        for row in rows
    ]
    return draw(saved(draw(with_filler(lines))))


@st.composite
def damaged(draw, text):
    """The text with a few stretches replaced by anything, syntax above all."""
    junk = st.one_of(st.text("\"'[]{}=:,;#*&-. \t\n01", max_size=4), st.text(max_size=3))
    for _ in range(draw(st.integers(1, 3))):
        start = draw(st.integers(0, len(text)))
        text = text[:start] + draw(junk) + text[start + draw(st.integers(0, 12)) :]
    return text.encode()
