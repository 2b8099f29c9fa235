"""Find the forge behind a git remote, and fetch from and push to it with the user's credentials."""

import os
import re
import subprocess
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path

from travis.error_codes import ErrorCode
from travis.errors import TravisError, require
from travis.git import (
    GIT_LOCATION_VARIABLES,
    SAFE_GIT_OPTIONS,
    as_repository,
    build_git_environment,
    get_git_common_directory,
    run_git,
    try_run_git,
)
from travis.mailbox.pull_requests import ForgeRemote
from travis.workers.forge.commands import format_error_output, run_network_command
from travis.workers.git.commits import is_ancestor
from travis.workers.git.history import TASK_BRANCH_PREFIX

HOST_PATTERN = r"[A-Za-z0-9][A-Za-z0-9.-]*"
REPOSITORY_PATTERN = r"[A-Za-z0-9][A-Za-z0-9_.-]*/(?!\.\.?(?:/|$))[A-Za-z0-9_.-]+?"
_REMOTE_URL_PATTERN = re.compile(
    rf"(?:(?P<scheme>https?|ssh|git\+ssh|git)://)?(?:[^/]*@)?(?P<host>{HOST_PATTERN})"
    rf"(?(scheme)(?::\d+)?/|:/?)(?P<repository>{REPOSITORY_PATTERN})(?:\.git)?/?"
)
_TIMEOUT_SECONDS = 600
_SSH_CONFIG_TIMEOUT_SECONDS = 10
_FETCH_OPTIONS = ("--quiet", "--no-tags", "--no-write-fetch-head", "--no-recurse-submodules")
_PUSH_OPTIONS = ("--porcelain", "--no-follow-tags", "--recurse-submodules=no")


def parse_remote_url(url: str) -> tuple[str, str] | None:
    """Return (host, OWNER/NAME) for the git `url`, or None if it is not on a forge."""
    if not (match := _REMOTE_URL_PATTERN.fullmatch(url)):
        return None
    host = match["host"]
    if match["scheme"] in (None, "ssh", "git+ssh") and not _is_domain_name(host):
        host = _resolve_ssh_alias(host)
    return re.sub(r"^(?:ssh|www)\.(?=github\.com$)", "", host.lower()), match["repository"]


def _is_domain_name(host: str) -> bool:
    """Return False for the usual forms of an ssh alias: `work` and `github.com-work`."""
    return bool(re.fullmatch(r".+\.[A-Za-z]+", host))


def _resolve_ssh_alias(alias: str) -> str:
    """Return the host name that the user's ssh configuration gives `alias`, with no connection."""
    with suppress(FileNotFoundError):
        process = run_network_command(["ssh", "-G", alias], os.environ, _SSH_CONFIG_TIMEOUT_SECONDS)
        if match := re.search(rf"(?m)^hostname ({HOST_PATTERN})$", process.stdout):
            return match[1]
    return alias


def get_forge_remote(root: Path, name: str) -> ForgeRemote:
    """Return the remote `name`, or raise `no_forge`."""
    configured_url = try_run_git(root, "config", f"remote.{name}.url")
    require(
        configured_url,
        ErrorCode.NO_FORGE,
        f"{root} has no remote {name!r}. Add it with `git remote add {name} URL`.",
    )
    # `insteadOf` can expand a shorthand, and can also replace the forge by a local mirror.
    for url in (try_run_git(root, "remote", "get-url", "--", name), configured_url):
        if location := parse_remote_url(url or ""):
            return ForgeRemote(name=name, host=location[0], repository=location[1])
    raise TravisError(
        ErrorCode.NO_FORGE,
        f"The URL of the remote {name!r} is not of the form HOST/OWNER/NAME, so it is not on "
        "GitHub. See `git remote -v`.",
    )


def require_same_push_repository(root: Path, remote: ForgeRemote) -> None:
    """Raise `no_forge` if a push to `remote` would reach another repository on a forge."""
    for url in run_git(root, "remote", "get-url", "--push", "--all", "--", remote.name).split("\n"):
        location = "/".join(parse_remote_url(url) or ())
        require(
            location.lower() in ("", f"{remote.host}/{remote.repository}".lower()),
            ErrorCode.NO_FORGE,
            f"The remote {remote.name!r} fetches from {remote.repository}, but pushes to "
            f"{location}. Add that as a remote, and run `git config remote.pushDefault REMOTE`.",
        )


class RemoteRepository:
    """The remote `name` of the repository `root`. `env` defaults to this process's environment."""

    def __init__(self, root: Path, name: str, env: Mapping[str, str] | None = None) -> None:
        self._root, self._name = root, name
        base_env = os.environ if env is None else env
        self._env = {
            **{key: value for key, value in base_env.items() if key not in GIT_LOCATION_VARIABLES},
            **build_git_environment(as_repository(root)),
            "GIT_TERMINAL_PROMPT": "0",
        }

    def fetch_branch(self, branch: str) -> str | None:
        """Return the tip of the remote's `branch`, fetched if necessary, or None if it is absent.

        No ref is written, so a kill leaves no lock file in the user's repository.
        """
        ref = f"refs/heads/{branch}"
        lines = self._run_checked("ls-remote", "--", self._name, ref).splitlines()
        tip = next((line.split()[0] for line in lines if line.endswith(f"\t{ref}")), None)
        # Unlike a test for the object, this fails for the remains of an interrupted fetch.
        connectivity_args = ("rev-list", "--quiet", "--objects", tip or "", "--not", "--all")
        if tip and try_run_git(self._root, *connectivity_args) is None:
            self._run_checked("fetch", *_FETCH_OPTIONS, "--no-auto-gc", "--", self._name, tip)
        return tip

    def update_tracking_branch(self, branch: str) -> None:
        """Fetch `branch` into the remote-tracking ref that the user's configuration gives it."""
        self._run_checked(
            "fetch", *_FETCH_OPTIONS, "--no-auto-gc", "--", self._name, f"refs/heads/{branch}"
        )

    def check_push(self, commit: str, branch: str) -> None:
        """Raise if the remote refuses the user's credentials for a push. This changes nothing."""
        refspec = f"{commit}:refs/heads/{branch}"
        self._run_checked("push", *_PUSH_OPTIONS, "--dry-run", "--", self._name, refspec)

    def push_commit(self, commit: str, branch: str, expected_tip: str | None) -> None:
        """Fast-forward `branch` from `expected_tip` to `commit`. None creates the branch.

        Raise `forge_refused` if the remote rejects the commit.
        """
        assert branch.startswith(TASK_BRANCH_PREFIX)
        assert expected_tip is None or is_ancestor(self._root, expected_tip, commit)
        # Hooks do not run, so Git LFS's pre-push hook does not upload the files.
        if any((get_git_common_directory(self._root) / "lfs/objects").glob("*/*/*")):
            self._run_checked("lfs", "push", self._name, commit)
        # The lease only adds a condition to this fast-forward. Without it, the push would undo
        # another person's reset or deletion of the branch.
        ref = f"refs/heads/{branch}"
        lease_option = f"--force-with-lease={ref}:{expected_tip or ''}"
        args = ("push", *_PUSH_OPTIONS, lease_option, "--", self._name, f"{commit}:{ref}")
        process = self._run_git(*args)
        if rejection := re.search(r"\[remote rejected\] (.*)", process.stdout):
            remote_lines = re.findall(r"(?m)^remote: (.*)", process.stderr)
            details = format_error_output(" ".join([rejection[1], *remote_lines]))
            is_race = re.search("cannot lock ref|failed to update ref", details)
            raise TravisError(
                ErrorCode.FORGE_UNAVAILABLE if is_race else ErrorCode.FORGE_REFUSED,
                f"{self._name} refused the push to {branch}: {details}.",
            )
        self._require_success("push", process)

    def _run_git(self, *args: str) -> subprocess.CompletedProcess[str]:
        argv = ["git", "-C", str(self._root), *SAFE_GIT_OPTIONS, *args]
        return run_network_command(argv, self._env, _TIMEOUT_SECONDS)

    def _run_checked(self, subcommand: str, *args: str) -> str:
        process = self._run_git(subcommand, *args)
        self._require_success(subcommand, process)
        return process.stdout

    def _require_success(self, subcommand: str, process: subprocess.CompletedProcess[str]) -> None:
        if process.returncode:
            raise TravisError(
                ErrorCode.FORGE_UNAVAILABLE,
                f"`git {subcommand} {self._name}` failed: {format_error_output(process.stderr)}. "
                "It must work with no prompt for a password.",
            )
