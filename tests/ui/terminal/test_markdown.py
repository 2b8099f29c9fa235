import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from travis.ui.terminal.markdown import renderer
from travis.ui.terminal.markdown.renderer import MarkdownRenderer, render_markdown
from travis.ui.terminal.styled_text import AnsiRenderer, measure_row, strip_styles, wrap_spans
from travis.ui.terminal.themes import BUILTIN_THEMES, DEFAULT_THEME_NAME

FRAGMENTS = [
    "word ",
    "漢字",
    "\n",
    "\n\n",
    "\r\n",
    "**",
    "`",
    "```py\n",
    "```",
    "> ",
    "- ",
    "1. ",
    "# ",
]
FRAGMENTS += [
    "| a | b |\n",
    "|-|-|\n",
    "[x](http://y)",
    "\x1b[2J",
    "\t",
    "&#27;",
    "long words " * 190,
]
texts = st.lists(st.sampled_from(FRAGMENTS), max_size=14).map("".join)


def render_lines(text, width=30):
    return list(map(strip_styles, render_markdown(text, width)))


def find_style(substring, text):
    return next(
        style
        for row in render_markdown(text, 60)
        for style, span_text in row
        if substring in span_text
    )


@settings(max_examples=60)
@given(texts, st.integers(1, 300), st.integers(12, 90))
def test_rendering_is_independent_of_delta_size(text, size, width):
    stream, rows = MarkdownRenderer(), []
    for offset in range(0, len(text), size):
        rows += stream.feed(text[offset : offset + size], width)
    assert all(measure_row(row) <= width for row in stream.render_pending(width))
    assert rows + stream.close(width) == render_markdown(text, width)
    render_ansi = "".join(map(AnsiRenderer(BUILTIN_THEMES[DEFAULT_THEME_NAME]).render, rows))
    assert "\x1b[2J" not in render_ansi and "\r" not in render_ansi and "\t" not in render_ansi


@given(st.lists(st.text("ab 漢é", max_size=30), max_size=5), st.integers(4, 20))
def test_wrap_spans_preserves_styled_characters_within_width(parts, width):
    def list_characters(spans):
        return [(style, letter) for style, text in spans for letter in text if letter != " "]

    spans = [(str(number), text) for number, text in enumerate(parts)]
    rows = wrap_spans(spans, width)
    assert list_characters(span for row in rows for span in row) == list_characters(spans)
    assert all(measure_row(row) <= width for row in rows)


@pytest.mark.parametrize(
    ("prefix", "delta"),
    [("", "**word** "), ("", "x"), ("```py\n", "x = 1\n"), ("|a|b|\n|-|-|\n", "|1|2|\n")],
)
def test_pending_row_count_is_bounded(prefix, delta):
    stream = MarkdownRenderer()
    final = stream.feed(prefix, 80)
    for _ in range(12_000 // len(delta)):
        final += stream.feed(delta, 80)
    assert len(stream.render_pending(80)) <= renderer._MAX_LINE_LENGTH // 80 + 2 < len(final)


def test_chunked_long_paragraph_wraps_like_unchunked_text():
    text = "plain **two bold** `some code` " * 300
    assert render_lines(text, 70) == list(
        map(strip_styles, wrap_spans(renderer.render_inline(text.strip()), 70))
    )


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("snake_case_name, 2 * 3 * 4", ["snake_case_name, 2 * 3 * 4"]),
        ("<b>List<int></b> \\*a\\*", ["<b>List<int></b> *a*"]),
        ("\n\na\n\n\n\nb\n\n", ["a", "", "b"]),
        ("- one two three four five six seven", ["• one two three four five six", "  seven"]),
        ("use `a | b`\nthen c", ["use a | b", "then c"]),
        ("[bank](http://evil.test)", ["bank (http://evil.test)"]),
        ("a|b\n-|-:\n1|2|3\n4|", ["a  │     b", "───┼──────", "1  │ 2 | 3", "4  │"]),
        ("a|b\n-|-", ["a  │ b", "───┼───"]),
    ],
)
def test_markdown_renders_expected_lines(text, expected):
    assert render_lines(text) == expected


def test_code_lines_are_not_wrapped():
    code = ["if x:", "    " + "y" * 100 + "  # **not bold**", "", "```"]
    text = "1. Run:\n   ````python\n" + "".join(f"   {line}\n" for line in code) + "   ````\nafter"
    assert render_lines(text)[2:] == [*code, "─" * 30, "after"]


def test_multiline_string_or_comment_keeps_its_style():
    python, script = '```py\nx = """a\nclass\n"""\nimport y', "```js\n/* a\n while\n*/\nreturn"
    assert [find_style("class", python), find_style("import", python)] == [
        "syntaxString",
        "syntaxKeyword",
    ]
    assert [find_style("while", script), find_style("return", script)] == [
        "syntaxComment",
        "syntaxKeyword",
    ]


def test_only_http_and_mailto_urls_are_hyperlinks():
    def render_ansi(text):
        return "".join(
            map(AnsiRenderer(BUILTIN_THEMES[DEFAULT_THEME_NAME]).render, render_markdown(text, 20))
        )

    address = "https://example.com/a/rather/long/path"
    assert render_ansi(f"See {address}.").count(f"\x1b]8;;{address}\x1b\\") == 3
    assert f"\x1b]8;;{address}\x1b\\" in render_ansi(f"[it]({address})")
    assert "\x1b]8" not in render_ansi("[it](ssh://host)")
