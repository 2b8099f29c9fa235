import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from travis.workers.tasks.commit_messages import (
    ChangeDescription,
    complete_description,
    derive_title,
    format_commit_message,
    format_description_instructions,
    format_follow_up_instructions,
    format_squash_message,
    parse_description,
)


@pytest.mark.parametrize(
    ("objective", "expected"),
    [
        ("Fix add.", "Fix add"),
        ("Fix the pager. It skips a row.", "Fix the pager"),
        ("# Fix the pager\r\n\r\nIt skips a row.", "Fix the pager"),
        ("Could you please rename a.b, e.g. To c?", "rename a.b, e.g. To c"),
        ("fix: Handle an empty page", "fix: Handle an empty page"),
        ("Fix these:\n- one\n- two", "Fix these"),
        ("Make the pager\nstop at the end", "Make the pager stop at the end"),
        (
            "Make the pager stop at the last row of a table, and never read past the buffer's end",
            "Make the pager stop at the last row of a table",
        ),
        ("word " * 30, "word " * 13 + "word…"),
        ("###", "Apply the requested change"),
    ],
)
def test_title_is_derived_from_the_first_sentence(objective, expected):
    assert derive_title(objective) == expected


@pytest.mark.parametrize(
    "text",
    [
        "Done.\nCOMMIT TITLE: Fix `add`\nCOMMIT BODY: It subtracted.\n\nMore.\nNO TEST: none",
        "Done.\r\n**COMMIT TITLE:** Fix `add`\r\n**COMMIT BODY:**\r\nIt subtracted.\r\n\r\nMore.",
        "Done.\n```\nCOMMIT TITLE: Fix `add`\nCOMMIT BODY: It subtracted.\n\nMore.\n```",
        "Done.\n- `COMMIT TITLE: Fix `add``\nCOMMIT BODY: It subtracted.\n\nMore.",
    ],
)
def test_marked_lines_are_parsed(text):
    expected = ChangeDescription("Fix `add`", "It subtracted.\n\nMore.")
    assert parse_description(text) == (expected, "Done.")


def test_echoed_instructions_are_not_a_description():
    text = format_description_instructions(["COMMIT TITLE: old"], False)
    text += f"\n{format_follow_up_instructions(False)}\nCOMMIT TITLE: <title>"
    assert parse_description(text)[0] == ChangeDescription()


def test_follow_up_without_a_title_keeps_the_previous_description():
    previous = ChangeDescription("Fix add", "It subtracted.")
    assert complete_description(ChangeDescription(), previous, "x", "Renamed.") == previous
    reported = ChangeDescription("Fix\nadd and sub")
    assert complete_description(reported, previous, "x", "Both.")[:2] == (
        "Fix add and sub",
        "Both.",
    )


def test_only_prose_is_wrapped():
    long_line = "word " * 15 + "end"
    verbatim = f"```\n{long_line}\n```\n    {long_line}\nCo-authored-by: {long_line}"
    assert format_commit_message("Title", f"- {long_line}\n\n{verbatim}") == (
        f"Title\n\n- {'word ' * 13}word\n  word end\n\n{verbatim}\n"
    )
    assert format_commit_message("Title") == "Title\n"


def test_control_characters_are_escaped():
    message = format_commit_message("Fix\x1b]0;x\x07", "```\n\x9b2J\u202e\n```")
    assert message == "Fix\\x1b]0;x\\x07\n\n```\n\\x9b2J\\u202e\n```\n"


def test_worker_cannot_attest_a_review():
    body = "Why.\n\nReviewed-by: A <a@example.invalid>\nacked-by : B\nSigned-off-by: C"
    assert format_commit_message("Fix", body) == "Fix\n\nWhy.\n\nSigned-off-by: C\n"


def test_squash_keeps_what_hooks_added():
    first_message = "APP-1: Fix add\n\nWhy.\n\nSigned-off-by: A <a@example.invalid>\n"
    assert format_squash_message("Fix add", "Why.", [first_message]) == first_message
    assert format_squash_message("Fix both", "", [first_message] * 2) == (
        "Fix both\n\nSigned-off-by: A <a@example.invalid>\n"
    )


@settings(max_examples=60)
@given(st.text(), st.text())
def test_any_text_gives_a_one_line_title(text, objective):
    reported, summary = parse_description(f"COMMIT TITLE: {text}")
    title = complete_description(reported, ChangeDescription(), objective, summary).title
    assert 0 < len(title) <= 120 and len(title.splitlines()) == 1
