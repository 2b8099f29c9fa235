"""Find what does not belong in a worker's commits. These queries run in the user's repository."""

import posixpath
from collections import Counter
from collections.abc import Collection, Iterator, Mapping, Sequence
from pathlib import Path
from typing import NamedTuple

from travis.git import (
    NO_GIT_TRANSPORT_ENV,
    ChangeKind,
    run_git,
    split_nul_paths,
    try_run_git,
)
from travis.text import format_count, format_name_list, replace_surrogates
from travis.workers.git.generated_paths import (
    MANIFESTS_BY_INSTALL_FILE,
    is_install_file,
    is_under,
)

MAX_NEW_FILE_COUNT = 200
MAX_NEW_FILE_BYTES = 2 * 2**20
MAX_NEW_BYTES = 10 * 2**20
_MAX_LISTED_GROUPS = 12
_MAX_SEARCHED_PATHS = 200
_MANIFEST_NAMES = frozenset({*names for names in MANIFESTS_BY_INSTALL_FILE.values()})


class Concern(NamedTuple):
    """Something that is probably a mistake. The worker is told once, and may then confirm it."""

    key: str
    text: str


def get_output_key(path: str) -> str:
    return f"output:{path}"


def list_added_paths(root: Path, commits: Sequence[str]) -> set[str]:
    """Return each path that one of `commits` adds, even if a later one removes it."""
    diff_args = ("diff-tree", "--stdin", "-r", "-z", "--no-commit-id", "--no-renames")
    filter_args = ("--name-only", "--diff-filter=A")
    stdin = "".join(f"{commit}\n" for commit in commits).encode()
    return set(split_nul_paths(run_git(root, *diff_args, *filter_args, stdin=stdin)))


def find_size_concerns(root: Path, base: str, commit: str) -> Iterator[Concern]:
    """Yield a concern if `commit` adds many files to `base`, and for each large one."""
    diff_args = ("diff-tree", "-r", "-z", "--find-renames=100%", "--diff-filter=A", base, commit)
    fields = split_nul_paths(run_git(root, *diff_args, env=NO_GIT_TRANSPORT_ENV))
    object_ids = "".join(f"{entry.split()[3]}\n" for entry in fields[::2]).encode()
    size_args = ("cat-file", "--buffer", "--batch-check=%(objectsize)")
    output = try_run_git(root, *size_args, stdin=object_ids, env=NO_GIT_TRANSPORT_ENV) or ""
    # A submodule has no size, and neither has a file that a partial clone omits.
    sizes = {
        path: int(line) if line.isdigit() else 0
        for path, line in zip(fields[1::2], output.splitlines(), strict=False)
    }
    large_paths = [path for path, size in sizes.items() if size > MAX_NEW_FILE_BYTES]
    for path in large_paths:
        yield Concern(f"size:{path}", f"{path} is a new file of {_format_size(sizes[path])}.")
    total_bytes = sum(sizes.values())
    if len(sizes) > MAX_NEW_FILE_COUNT or (total_bytes > MAX_NEW_BYTES and not large_paths):
        yield Concern("size", f"It adds {len(sizes):,} files, of {_format_size(total_bytes)}.")


def _format_size(byte_count: int) -> str:
    return f"{byte_count / 2**20:.1f} MiB"


def find_output_concerns(
    committed_paths: Collection[str], omitted_paths: Collection[str], changes: Collection[str]
) -> Iterator[Concern]:
    """Yield a concern for each probably generated path, whether it is committed or omitted."""
    for path in sorted(committed_paths):
        yield Concern(
            get_output_key(path),
            f"{path} is committed, but seems to be generated. If so, remove it from the commits.",
        )
    # Running the tests may create a lockfile, which is no surprise unless packaging is the task.
    is_packaging_task = not changes or any(
        posixpath.basename(path) in _MANIFEST_NAMES or is_install_file(path) for path in changes
    )
    for path in sorted(omitted_paths):
        if is_packaging_task or not is_install_file(path):
            yield Concern(
                get_output_key(path),
                f"{path} is left out, since it seems to be generated. To commit it, `git add` it.",
            )


def list_new_conflict_markers(root: Path, base: str, commit: str) -> list[str]:
    """Return the files of `commit` that have conflict markers, and other ones than in `base`."""
    diff_args = ("diff-tree", "-r", "-z", "--name-only", "--diff-filter=AM", "-S>>>>>>> ")
    if not (paths := split_nul_paths(try_run_git(root, *diff_args, base, commit) or "")):
        return []
    grep_args = ("grep", "--no-color", "-lzIE", "--all-match", "-e", "^<{7} ", "-e", "^>{7} ")
    output = try_run_git(root, *grep_args, commit, "--", *paths[:_MAX_SEARCHED_PATHS]) or ""
    return [entry.removeprefix(f"{commit}:") for entry in split_nul_paths(output)]


def describe_contents(changes: Mapping[str, ChangeKind], omitted_paths: Collection[str]) -> str:
    """Return a summary of a commit for the worker. Many files are grouped by directory."""
    if len(changes) <= _MAX_LISTED_GROUPS:
        entries = [f"{path} ({kind})" for path, kind in changes.items()]
    else:
        counts = Counter("".join(path.partition("/")[:2]) for path in changes)
        entries = [
            f"{name} ({format_count(count, 'file')})" if name.endswith("/") else name
            for name, count in counts.most_common()
        ]
    text = f"The commit changes {format_name_list(entries, _MAX_LISTED_GROUPS) or 'nothing'}."
    roots = sorted(p for p in omitted_paths if not is_under(posixpath.dirname(p), omitted_paths))
    return replace_surrogates(f"{text} Left out: {format_name_list(roots)}." if roots else text)
