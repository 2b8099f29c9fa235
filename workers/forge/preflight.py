"""Choose where a pull request goes, and check before any work that it can be opened there."""

from collections.abc import Iterable
from pathlib import Path

from travis.error_codes import ErrorCode
from travis.errors import TravisError, require
from travis.git import run_git, try_run_git
from travis.mailbox.pull_requests import ForgeRemote, PullRequest, PullRequestTarget
from travis.mailbox.records import Task, generate_id
from travis.text import format_count
from travis.workers.forge.github import open_forge
from travis.workers.forge.remotes import (
    RemoteRepository,
    get_forge_remote,
    require_same_push_repository,
)
from travis.workers.git.history import TASK_BRANCH_PREFIX, is_uncommitted_snapshot
from travis.workers.tasks.queries import get_task_branch

_DEFAULT_REMOTE = "origin"


def find_upstream(root: Path, revision: str) -> tuple[ForgeRemote, str | None]:
    """Return the remote of `revision`, and its branch there if `revision` names a branch."""
    ref = _get_full_ref(root, revision)
    remote_names = run_git(root, "remote").split()
    for name in remote_names:
        if ref.startswith(prefix := f"refs/remotes/{name}/"):
            return get_forge_remote(root, name), ref.removeprefix(prefix)
    name = remote_names[0] if len(remote_names) == 1 else _DEFAULT_REMOTE
    if not ref.startswith("refs/heads/"):
        return get_forge_remote(root, name), None
    branch = ref.removeprefix("refs/heads/")
    if (upstream_name := try_run_git(root, "config", f"branch.{branch}.remote")) in remote_names:
        name = str(upstream_name)
        ref = try_run_git(root, "config", f"branch.{branch}.merge") or ref
    return get_forge_remote(root, name), ref.removeprefix("refs/heads/")


def _get_full_ref(root: Path, revision: str) -> str:
    git_args = ("rev-parse", "--verify", "--symbolic-full-name", "--end-of-options", revision)
    return try_run_git(root, *git_args) or ""


def _find_push_remote(root: Path, revision: str, base_remote: ForgeRemote) -> ForgeRemote:
    """Return the remote to which git pushes `revision`'s branch: a fork, or `base_remote`."""
    branch = _get_full_ref(root, revision).removeprefix("refs/heads/")
    name = try_run_git(root, "config", f"branch.{branch}.pushRemote") or try_run_git(
        root, "config", "remote.pushDefault"
    )
    push_remote = get_forge_remote(root, name) if name else base_remote
    require(
        push_remote.host == base_remote.host,
        ErrorCode.NO_FORGE,
        f"The push remote {name!r} is on {push_remote.host}, so it cannot be a fork of "
        f"{base_remote.host}/{base_remote.repository}.",
    )
    require_same_push_repository(root, push_remote)
    return push_remote


def prepare_target(
    root: Path, revision: str, tasks: Iterable[Task], is_branch_name: bool = False
) -> PullRequestTarget:
    """Return where to propose `tasks`: the remote's branch for `revision`, or else its default one.

    If `is_branch_name`, `revision` names the branch, which may exist only on the remote.
    Raise if gh, its login or the push would fail, or if the user's own commits would be published.
    """
    base_remote, branch = find_upstream(root, revision)
    push_remote = _find_push_remote(root, revision, base_remote)
    repository = open_forge(base_remote.host, base_remote.repository).fetch_repository()
    push_repository = (
        repository
        if push_remote == base_remote
        else open_forge(push_remote.host, push_remote.repository).fetch_repository()
    )
    require(
        push_repository.can_push,
        ErrorCode.FORGE_REFUSED,
        f"Your account cannot push to {push_remote.repository}. To use a fork, add it as a remote "
        "and run `git config remote.pushDefault REMOTE`.",
    )
    remote = RemoteRepository(root, base_remote.name)
    candidates = [branch or revision] if is_branch_name else [branch, repository.default_branch]
    for base_branch in filter(None, candidates):
        if base_tip := remote.fetch_branch(base_branch):
            break
    else:
        raise TravisError(
            ErrorCode.INVALID_BASE,
            f"{base_remote.repository} has no branch {candidates[-1] or branch or 'at all'} for "
            "the pull request to target. Push it first.",
        )
    upstream = f"{base_remote.name}/{base_branch}"
    start_commits = {task.launch.base for task in tasks if task.launch and task.launch.base}
    require(
        not any(is_uncommitted_snapshot(root, commit) for commit in start_commits),
        ErrorCode.INVALID_BASE,
        "With --include-uncommitted, a pull request would publish your uncommitted files. "
        "Commit and push them first, or land the work locally.",
    )
    unpublished_count = int(run_git(root, "rev-list", "--count", *start_commits, f"^{base_tip}"))
    require(
        not unpublished_count,
        ErrorCode.INVALID_BASE,
        f"The pull request would publish {format_count(unpublished_count, 'commit')} of yours "
        f"that {upstream} lacks. Push your branch first, or hand off with `--base {upstream}`.",
    )
    probe_branch = TASK_BRANCH_PREFIX + generate_id("probe")
    RemoteRepository(root, push_remote.name).check_push(base_tip, probe_branch)
    return PullRequestTarget(
        base_remote=base_remote, base_branch=base_branch, push_remote=push_remote
    )


def can_have_pull_request(task: Task) -> bool:
    """Return False for an attempt in a race, and for a task that does not commit changes."""
    definition = task.definition
    return bool(
        task.parent_id is None
        and task.launch
        and task.launch.base
        and definition.commit_policy == "commit"
        and definition.ownership["ownedPaths"]
    )


def build_pull_request(task: Task, target: PullRequestTarget, round_limit: int) -> PullRequest:
    return PullRequest(
        id=generate_id("pull"),
        run_id=task.run_id,
        task_id=task.id,
        target=target,
        branch=get_task_branch(task),
        round_limit=round_limit,
    )
