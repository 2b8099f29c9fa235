"""Rewrite a patch so that the classic applier produces the same files as `git apply`."""

import os
import re

from travis.traaviis.execution.patches import apply_patch
from travis.traaviis.profiles.classic.patch_applier import apply_classic_patch
from travis.traaviis.sessions import EpisodeSession
from travis.traaviis.storage.file_hashing import hash_chunks, split_lines

# Syntax that the two interpret differently: git headers, no context, a missing final newline.
_AMBIGUOUS_SYNTAX = re.compile(rb"(?m)^(diff |Index: |\\|@@ -\d+,0 |--- (.*\t|\"))")
_UNSUPPORTED_PATCH_MESSAGE = "This task's verifiers do not support symlinks or binary files."
_NO_NEWLINE_MARKER = b"\\ No newline at end of file\n"


def normalize_patch(patch: bytes, session: EpisodeSession) -> bytes | None:
    """Return the patch to score, or None if `patch` is unusable. It is rewritten only if needed."""
    if not hash_chunks([patch]).is_utf8:
        return None
    subject, workspace = session.task.subject, session.workspace
    classic_files = apply_classic_patch(patch, subject.read)
    if _AMBIGUOUS_SYNTAX.search(patch):
        workspace.reset()
        if apply_patch(workspace, patch, session.directory):
            expected_files = {
                path: workspace.read(path) for path in sorted(workspace.list_changes())
            }
            if any((workspace.root / path).is_symlink() for path in expected_files):
                session.options.report_progress(_UNSUPPORTED_PATCH_MESSAGE)
                return None
            if _filter_changed_files(expected_files, session) != _filter_changed_files(
                classic_files, session
            ):
                return _rewrite_patch(_filter_changed_files(expected_files, session) or {}, session)
    return None if classic_files == {} else patch


def _filter_changed_files(
    files: dict[str, bytes | None] | None, session: EpisodeSession
) -> dict[str, bytes | None] | None:
    read_file = session.task.subject.read
    return files and {path: data for path, data in files.items() if data != read_file(path)}


def _rewrite_patch(
    expected_files: dict[str, bytes | None], session: EpisodeSession
) -> bytes | None:
    read_file = session.task.subject.read
    patch = b"".join(
        format_file_diff(path, read_file(path), after) for path, after in expected_files.items()
    )
    if not hash_chunks([patch]).is_utf8 or apply_classic_patch(patch, read_file) != expected_files:
        session.options.report_progress(_UNSUPPORTED_PATCH_MESSAGE)
        return None
    session.options.report_progress(
        "The patch was rewritten into the form that this task's verifiers read."
    )
    return patch or None


def format_file_diff(path: str, before: bytes | None, after: bytes | None) -> bytes:
    old_lines, new_lines = (
        [] if before is None else split_lines(before),
        split_lines(after) if after else [],
    )
    has_final_newline = before is None or before.endswith(b"\n")
    trailer = b""
    if after and after.endswith(b"\n") and not has_final_newline:
        # The applier cannot add a final newline, but it can add an empty line.
        new_lines.append(b"")
    elif after and not after.endswith(b"\n"):
        trailer = _NO_NEWLINE_MARKER
    prefix_length = suffix_length = 0
    min_line_count = min(len(old_lines), len(new_lines))
    # Keep one equal line at each end: a hunk without old lines is applied at the wrong offset.
    while (
        prefix_length + 1 < min_line_count
        and old_lines[prefix_length : prefix_length + 2]
        == new_lines[prefix_length : prefix_length + 2]
    ):
        prefix_length += 1
    while (
        not trailer
        and prefix_length + suffix_length + 1 < min_line_count
        and old_lines[-suffix_length - 1] == new_lines[-suffix_length - 1]
    ):
        suffix_length += 1
    old_lines, new_lines = (
        old_lines[prefix_length : len(old_lines) - suffix_length],
        new_lines[prefix_length : len(new_lines) - suffix_length],
    )
    source = "/dev/null" if before is None else f"a/{path}"
    target = "/dev/null" if after is None else f"b/{path}"
    old_start = 0 if before is None else prefix_length + 1
    hunk = f"-{old_start},{len(old_lines)} +{prefix_length + 1},{len(new_lines)}"
    header = os.fsencode(f"--- {source}\n+++ {target}\n@@ {hunk} @@\n")
    body = [b"-" + line + b"\n" for line in old_lines] + [b"+" + line + b"\n" for line in new_lines]
    return header + b"".join(body) + trailer
