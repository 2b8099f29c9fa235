"""Walk a directory tree, skipping the paths that gitignore rules exclude."""

import os
from collections.abc import Callable, Container, Iterator, Sequence
from pathlib import Path

lazy from pathspec import GitIgnoreSpec

_IgnoreRules = list[tuple[int, "GitIgnoreSpec"]]  # (length of the directory path, its rules)


def find_checkout_root(directory: Path) -> Path | None:
    return next(
        (ancestor for ancestor in (directory, *directory.parents) if (ancestor / ".git").exists()),
        None,
    )


def walk_unignored_paths(
    directory: Path,
    predicate: Callable[[str], object],
    ignore_files: Sequence[str] = (".gitignore",),
    *,
    inherit_rules: bool = True,  # also apply the ignore files above `directory`
    pruned_names: Container[str] = (".git/",),
) -> Iterator[str]:
    """Yield the relative paths below `directory` that match `predicate` and are not ignored.

    Directory paths end with a slash.
    """
    rules_root = (inherit_rules and find_checkout_root(directory)) or directory
    rules: _IgnoreRules = []
    for ancestor in reversed(directory.parents[: len(directory.parts) - len(rules_root.parts)]):
        rules += _read_ignore_rules(os.path.join(ancestor, ""), ignore_files)
    root_prefix = os.path.join(directory, "")
    # If `directory` itself is ignored, the caller asked for it explicitly, so drop the rules.
    pending = [(root_prefix, [] if _is_ignored(root_prefix, rules) else rules)]
    while pending:
        current_directory, rules = pending.pop()
        rules = rules + _read_ignore_rules(current_directory, ignore_files)
        subdirectories = []
        for name in list_directory_names(current_directory):
            path = current_directory + name
            is_directory, is_match = name.endswith("/"), predicate(path[len(root_prefix) :])
            if name in pruned_names or not (is_directory or is_match) or _is_ignored(path, rules):
                continue
            if is_match:
                yield path[len(root_prefix) :]
            if is_directory and os.access(path, os.R_OK | os.X_OK):
                subdirectories.append((path, rules))
        pending += reversed(subdirectories)


def list_directory_names(directory: Path | str) -> list[str]:
    with os.scandir(directory) as entries:
        names = [
            f"{entry.name}/" if entry.is_dir(follow_symlinks=False) else entry.name
            for entry in entries
        ]
    return sorted(names, key=str.casefold)


def _read_ignore_rules(directory: str, ignore_file_names: Sequence[str]) -> _IgnoreRules:
    files = [
        Path(directory, name) for name in ignore_file_names if os.path.isfile(directory + name)
    ]
    lines = [line for f in files for line in f.read_text("utf-8-sig", "replace").splitlines()]
    if not lines:
        return []
    return [(len(directory), GitIgnoreSpec.from_lines(filter(_is_pattern, lines)))]


def _is_pattern(line: str) -> bool:
    """Return False for the invalid lines that git skips and on which pathspec raises."""
    return line.strip() != "!" and not line.rstrip().endswith("\\")


def _is_ignored(path: str, rules: _IgnoreRules) -> bool:
    for prefix_length, spec in reversed(rules):
        if (is_ignored := spec.check_file(path[prefix_length:]).include) is not None:
            return is_ignored
    return False
