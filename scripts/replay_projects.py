"""Hand off one real commit of each project with no flag or setting, and tabulate the verdicts.

    .venv/bin/python scripts/replay_projects.py --output DIRECTORY CLONE...

For each CLONE, a scripted worker applies the newest commit that changes both code and tests, on its
parent, through a plain `travis234 handoff "SUBJECT"`. HOME is new, so every cache starts empty. The
package managers must be on PATH. Results are saved as they arrive, and repeating the command
resumes it.
"""

import argparse
import json
import re
import sys
import time
from pathlib import Path
from typing import Any

from replay_commits import (
    AUXILIARY_PATH_PATTERN,
    TEST_PATH_PATTERN,
    open_replay_repository,
    run_handoff,
    save_json,
)

from travis.errors import TravisError
from travis.git import list_changes, run_git, run_git_bytes
from travis.mailbox.states import PASSING_VERDICTS

SOURCE_PATH_PATTERN = re.compile(r"\.(py|[cm]?[jt]sx?|go|rs)$")


def select_commit(clone: Path) -> str:
    """Return the newest non-merge commit of `clone` that changes both code and tests."""
    for commit in run_git(clone, "rev-list", "--no-merges", "--min-parents=1", "HEAD").split():
        changed_paths = list_changes(clone, f"{commit}^", commit)
        paths = list(filter(SOURCE_PATH_PATTERN.search, changed_paths))
        code_paths = [
            path
            for path in paths
            if not (TEST_PATH_PATTERN.search(path) or AUXILIARY_PATH_PATTERN.search(path))
        ]
        if code_paths and (
            any(map(TEST_PATH_PATTERN.search, paths))
            or has_new_inline_test(clone, commit, code_paths)
        ):
            return commit
    raise SystemExit(f"{clone} has no commit that changes both code and tests.")


def has_new_inline_test(clone: Path, commit: str, paths: list[str]) -> bool:
    patch = run_git(clone, "diff-tree", "--patch", commit, "--", *paths)
    return bool(re.search(r"(?m)^\+\s*#\[test\]", patch))


def replay_project(clone: Path) -> dict[str, Any]:
    commit = select_commit(clone)
    subject = run_git(clone, "log", "-1", "--format=%s", commit)
    patch = run_git_bytes(clone, "diff-tree", "--patch", "--binary", f"{commit}^", commit)
    with open_replay_repository(clone, commit) as repo:
        (repo.parent / "change.patch").write_bytes(patch)
        start_time = time.monotonic()
        task = run_handoff(repo, subject, [], run_git(clone, "rev-parse", f"{commit}^{{tree}}"))
    return {
        "commit": commit,
        "subject": subject,
        "seconds": time.monotonic() - start_time,
        "task": task,
    }


def format_report(results: dict[str, dict[str, Any]]) -> str:
    lines, misses = ["| Project | Commit | Checks | Verdict |", "|---|---|---|---|"], []
    for name, result in results.items():
        task = result["task"]
        checks = ", ".join(f"`{check['command']}`" for check in task.get("checks", ()))
        lines.append(f"| {name} | {result['commit'][:10]} | {checks} | `{task['verdict']}` |")
        # `unchecked` is accepted, but means that no test command was detected.
        if task["verdict"] not in PASSING_VERDICTS or task["verdict"] == "unchecked":
            misses.append(f"- {name}: `{task['verdict']}`. {task['reason']}")
    summary = f"Accepted: {len(results) - len(misses)} of {len(results)}"
    return "\n".join([*lines, "", summary, "", *misses]).rstrip()


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawTextHelpFormatter
    )
    parser.add_argument("clones", nargs="*", type=Path, metavar="CLONE")
    parser.add_argument("--output", type=Path, required=True, metavar="DIRECTORY")
    args = parser.parse_args()
    args.output.mkdir(parents=True, exist_ok=True)
    for clone in map(Path.resolve, args.clones):
        if not (path := args.output / f"{clone.name}.json").exists():
            try:
                save_json(path, result := replay_project(clone))
            except TravisError as error:
                raise SystemExit(f"{clone}: {error}") from None
            print(clone.name, result["task"]["verdict"], file=sys.stderr)
    paths = sorted(args.output.glob("*.json"))
    print(format_report({path.stem: json.loads(path.read_text()) for path in paths}))


if __name__ == "__main__":
    main()
