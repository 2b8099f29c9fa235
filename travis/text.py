"""Sanitize, truncate and format text for display."""

import re
from collections.abc import Sequence

lazy from travis.redact import redact_excerpt

# C0 and C1 controls except tab and newline, bidirectional overrides, and lone surrogates.
_UNPRINTABLE_PATTERN = "[\x00-\x08\x0b-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069\ud800-\udfff]"


def escape_unprintable(text: str) -> str:
    """Return `text` with the control characters that a terminal would interpret escaped."""
    if text.replace("\n", "").isprintable():  # compiling the pattern takes 1 ms
        return text
    return re.sub(
        _UNPRINTABLE_PATTERN, lambda match: ascii(match[0])[1:-1], text.replace("\r\n", "\n")
    )


def truncate_to_line(text: str, max_length: int) -> str:
    """Return `text` as one line of at most `max_length` characters.

    Known secrets are redacted first, because a truncated secret would no longer be recognized.
    """
    excerpt = redact_excerpt(text[: max_length * 20], cut_end=len(text) > max_length * 20)
    line = " ".join(excerpt.split())
    return line if len(line) <= max_length else line[: max_length - 1] + "…"


def format_count(number: int, noun: str) -> str:
    return f"{number:,} {noun}{'' if number == 1 else 's'}"


def replace_surrogates(text: str) -> str:
    """Return `text` with `?` for each lone surrogate, as undecodable file names contain."""
    return text.encode(errors="replace").decode()


def format_name_list(names: Sequence[str], max_names: int = 10) -> str:
    overflow_suffix = f" and {len(names) - max_names:,} more" if len(names) > max_names else ""
    return ", ".join(names[:max_names]) + overflow_suffix
