"""Find the commits that can become tasks: those that change both code and tests."""

import re
from collections.abc import Iterator

from travis.git import GitError, Repository, run_git
from travis.text import replace_surrogates
from travis.traaviis.authoring import repository_export
from travis.traaviis.authoring.suite_builder import TaskSource
from travis.traaviis.from_repo import TaskRequest
from travis.traaviis.refusal import Refusal
from travis.traaviis.refusal_codes import RefusalCode
from travis.traaviis.verification.protected_files import is_test_path

# A larger change is usually a migration or a trunk merge, which its message does not specify.
_MAX_CHANGED_FILES = 50
_MAX_MERGED_COMMITS = 20
_DOCUMENTATION_PATH = re.compile(
    r"(?i)\.(md|rst|adoc)$|^(docs?|\.github)/|(^|/)(changes|changelog|news|license|authors)(\.txt)?$"
)
_TRAILER = re.compile(r"(?im)^([\w-]+-by|change-id|cc): .*\n?|^\(cherry picked from .*\n?")


def mine_commits(settings: TaskRequest, revisions: str, max_commits: int) -> Iterator[TaskSource]:
    """Return task sources from the last `max_commits` commits of `revisions`, newest first."""
    repository = repository_export.open_repository(settings.repository)
    try:
        git_args = (f"--max-count={max_commits}", "--parents", "--end-of-options", revisions, "--")
        lines = run_git(repository, "rev-list", *git_args).splitlines()
    except GitError:
        raise Refusal(
            RefusalCode.FIX_UNKNOWN, f"{revisions} names no commits in {settings.repository}."
        ) from None
    return _iter_task_sources(settings, lines)


def _iter_task_sources(settings: TaskRequest, rev_list_lines: list[str]) -> Iterator[TaskSource]:
    repository = repository_export.open_repository(settings.repository)
    for commit, *parents in map(str.split, rev_list_lines):
        if not parents or not _has_code_and_test_changes(repository, parents[0], commit):
            continue
        commits = [commit]
        if len(parents) > 1:
            # Use a merge only if none of its commits changes both code and tests.
            git_args = ("--no-merges", "--reverse", "--min-parents=1", f"{parents[0]}..{commit}")
            commits = run_git(repository, "rev-list", *git_args).split()
            if len(commits) > _MAX_MERGED_COMMITS or any(
                _has_code_and_test_changes(repository, f"{c}^", c) for c in commits
            ):
                continue
        if message := "\n\n".join(
            filter(
                None, (_read_commit_message(repository, branch_commit) for branch_commit in commits)
            )
        ):
            title_tokens = re.findall(r"[a-z0-9]+", message.partition("\n")[0].lower())
            name = "-".join([commit[:10], *title_tokens[:6]])[:60]
            yield TaskSource(name, commit, settings._replace(objective=message, fix=commit))


def _has_code_and_test_changes(repository: Repository, base_commit: str, commit: str) -> bool:
    changes = repository_export.list_changed_files(repository, base_commit, commit)
    has_test_changes = any(
        is_test_path(path) and change != "deleted" for path, change in changes.items()
    )
    has_code_changes = any(
        not is_test_path(path) and not _DOCUMENTATION_PATH.search(path) for path in changes
    )
    return has_test_changes and has_code_changes and len(changes) <= _MAX_CHANGED_FILES


def _read_commit_message(repository: Repository, commit: str) -> str:
    git_args = ("--no-show-signature", "--encoding=UTF-8", "--format=%B")
    return _TRAILER.sub(
        "", replace_surrogates(run_git(repository, "log", "-1", *git_args, commit))
    ).strip()
