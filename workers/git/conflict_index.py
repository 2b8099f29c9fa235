"""Show a committed conflict as an unresolved one, to the worker that resolves it."""

import os
import re
from pathlib import Path

from travis.git import Repository, run_git, run_git_bytes
from travis.workers.git.commit_contents import list_new_conflict_markers

_CONFLICT_HUNK = re.compile(rb"(?ms)^<{7} [^\n]*\n(.*?)^={7}\r?\n(.*?)^>{7} [^\n]*\n")


def stage_conflicts(root: Path, repository: Repository, parent: str, conflict_commit: str) -> None:
    """Make each file to which `conflict_commit` adds markers unmerged in `repository`.

    `git status` and `git diff` then show the conflicts. The two sides come from the markers, since
    a squashed commit has only one `parent`. `root` is the user's repository.
    """
    entries = []
    for path in list_new_conflict_markers(root, parent, conflict_commit):
        mode, _, object_id, *_ = run_git(root, "ls-tree", conflict_commit, "--", path).split()
        content = run_git_bytes(root, "cat-file", "blob", object_id)
        entries.append(f"0 {object_id} 0\t{path}\0")  # removes the merged entry
        # The stages are the common ancestor, our side and their side.
        for stage, replacement in enumerate((b"", rb"\1", rb"\2"), start=1):
            version = _CONFLICT_HUNK.sub(replacement, content)
            version_id = run_git(repository, "hash-object", "-w", "--stdin", stdin=version)
            entries.append(f"{mode} {version_id} {stage}\t{path}\0")
    run_git(repository, "update-index", "-z", "--index-info", stdin=os.fsencode("".join(entries)))
