"""Show a change as a unified diff, and apply a subset of its hunks."""

from difflib import SequenceMatcher, unified_diff

_MAX_DIFF_LENGTH = 4000


def format_diff(old: bytes, new: bytes) -> str:
    """Return the hunks that turn `old` into `new`, without file headers."""
    if b"\0" in old or b"\0" in new:
        return "The binary content differs."
    old_lines, new_lines = (content.decode(errors="replace").splitlines() for content in (old, new))
    diff = "\n".join(list(unified_diff(old_lines, new_lines, n=2, lineterm=""))[2:])
    if len(diff) > _MAX_DIFF_LENGTH:
        return f"{diff[:_MAX_DIFF_LENGTH]}\n[truncated]"
    return diff or "Only the file's existence, mode or line endings differ."


def list_intermediate_versions(old: bytes, new: bytes) -> list[bytes]:
    """Return `old`, and then `old` with each further hunk applied. The last element is `new`."""
    old_lines, new_lines = old.splitlines(keepends=True), new.splitlines(keepends=True)
    return [
        old,
        *(
            b"".join(new_lines[: group[-1][4]] + old_lines[group[-1][2] :])
            for group in SequenceMatcher(None, old_lines, new_lines).get_grouped_opcodes(2)
        ),
    ]
