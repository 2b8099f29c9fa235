import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from travis.settings import update_json_file
from travis.ui.chat import prompt_history
from travis.ui.terminal import keys
from travis.ui.terminal.editor import EDITOR_KEYS, Editor
from travis.ui.terminal.keys import Key, KeyDecoder
from travis.ui.terminal.styled_text import measure_row, strip_styles

KEY_NAMES_BY_SEQUENCE = {
    "a": "a",
    "漢": "漢",
    "\r": "enter",
    "\n": "ctrl j",
    "\x1b\r": "meta enter",
    "\x1b[13;2u": "shift enter",
    "\x1b[27;2;13~": "shift enter",
    "\x1b[99;5u": "ctrl c",
    "\x1b[1089::99;5u": "ctrl c",  # a Russian layout
    "\x1b[106::99;5u": "ctrl j",  # Dvorak
    "\x1b[97:65;4u": "meta A",
    "\x1b[1;3A": "meta up",
    "\x1b[200~\x03\r\x1b[A\x1b[201~": "paste",
}


def apply_keys(text, *names, width=80, history=()):
    editor = Editor(text, history)
    for name in names:
        editor.render(width, 10)
        editor.handle_key(Key(name, ""))
    return f"{editor.text[: editor.cursor]}^{editor.text[editor.cursor :]}"


@given(st.lists(st.sampled_from(list(KEY_NAMES_BY_SEQUENCE))), st.integers(1, 9))
def test_key_decoding_is_independent_of_chunk_size(sequences, size):
    data, decoder = "".join(sequences).encode(), KeyDecoder()
    decoded_keys = [
        key
        for offset in range(0, len(data), size)
        for key in decoder.feed(data[offset : offset + size])
    ]
    assert [key.name for key in decoded_keys] == [KEY_NAMES_BY_SEQUENCE[item] for item in sequences]


def test_lone_escape_is_decoded_on_flush():
    decoder = KeyDecoder()
    assert list(decoder.feed(b"\x1b")) == [] and decoder.has_partial_key
    assert [key.name for key in decoder.feed(b"")] == ["esc"]


def test_oversized_paste_is_discarded():
    decoder = KeyDecoder()
    data = b"\x1b[200~" + b"x\r" * (keys.MAX_PASTE_BYTES // 2 + 1) + b"\x1b[201~y"
    assert [key.name for key in decoder.feed(data)] == ["long paste", "y"]


@pytest.mark.parametrize(
    ("text", "key_names", "result"),
    [
        ("abcdef\nx\nabcd", ["up", "up"], "abcd^ef\nx\nabcd"),
        ("漢字漢字\nabcd", ["up"], "漢字^漢字\nabcd"),
        ("a👩‍👩‍👧", ["backspace"], "a^"),
        ("run src/a.py", ["ctrl w"], "run ^"),
        ("run src/a.py", ["meta backspace"], "run src/a.^"),
        ("one two", ["meta b", "ctrl k", "ctrl a", "ctrl y"], "two^one "),
        ("one\ntwo", ["ctrl u", "ctrl u"], "one^"),
        ("draft", ["ctrl u", "ctrl _"], "draft^"),
        ("", ["left", "right", "delete", "down", "f5"], "^"),
    ],
)
def test_editing_keys(text, key_names, result):
    assert apply_keys(text, *key_names) == result


def test_history_navigation_restores_the_draft():
    history = ["old", "two\nlines"]
    assert apply_keys("draft", "up", "up", "up", history=history) == "old^"
    assert apply_keys("draft", "up", "up", "down", "down", history=history) == "draft^"
    assert apply_keys("draft", "up", "!", "up", history=history) == "two^\nlines!"


def test_long_paste_label_is_atomic_and_expands_on_commit():
    editor, text = Editor(), "line\n" * 50
    editor.paste(text)
    editor.paste(text.upper())
    editor.handle_key(Key("backspace", ""))
    assert (editor.text, editor.commit_text()) == ("[paste 1: 50 lines]", text)
    editor.handle_key(Key("up", ""))
    assert editor.expanded_text == text


@settings(max_examples=60)
@given(
    st.text("ab 漢\n\t\x1b\u0301", max_size=60),
    st.lists(st.sampled_from([*sorted(EDITOR_KEYS), "x", " ", "字"]), max_size=20),
    st.integers(8, 30),
)
def test_cursor_stays_within_text_and_viewport(text, key_names, width):
    editor = Editor(text, ["earlier"])
    for name in key_names:
        editor.handle_key(Key(name, ""))
        rows, row, column = editor.render(width, 3)
        assert 0 <= editor.cursor <= len(editor.text)
        assert 0 <= row < len(rows) <= 3 and column < width
        assert all(measure_row(item) <= width and "\x1b" not in strip_styles(item) for item in rows)


def test_prompt_history_is_per_workspace_and_redacted(tmp_path):
    secret = "sk-ant-api03-" + "a1B2" * 10
    for line in ("two\nlines", f"use {secret}", " private", "!!cat .env", "/login groq"):
        prompt_history.append_prompt(tmp_path, line)
    assert prompt_history.load_prompts(tmp_path) == ["two\nlines", "use [redacted]"]
    assert prompt_history.load_prompts(tmp_path / "other") == []


def test_updating_settings_preserves_other_keys_and_symlink(home):
    real, link = home / "dotfiles.json", home / ".travis234/agent/settings.json"
    real.write_bytes(b'\xef\xbb\xbf{"shellPath": "/bin/sh"}\r\n')
    link.parent.mkdir(parents=True)
    link.symlink_to(real)
    update_json_file(link, lambda values: values.update(theme="Black Ice"))
    assert link.is_symlink() and "shellPath" in real.read_text() and "Black Ice" in real.read_text()
