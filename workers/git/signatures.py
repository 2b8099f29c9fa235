"""Sign commits with the user's key when they are landed or pushed.

A worker's commits are unsigned, because the key never enters its sandbox. A signature changes a
commit's id, so each commit gets a signed copy with the same tree, author and message. Verdicts keep
naming the original.
"""

import os
import shutil
import subprocess
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path

from travis.error_codes import ErrorCode
from travis.errors import TravisError
from travis.git import GitError, RepositoryLike, find_commit, run_git, try_run_git
from travis.workers.git import commits
from travis.workers.git.config import read_config

# Each ref is named after an original commit, and points to its signed copy.
_SIGNED_REF_PREFIX = f"{commits.PRIVATE_REF_PREFIX}signed/"
_PROGRAM_BY_FORMAT = {"openpgp": "gpg", "x509": "gpgsm", "ssh": "ssh-keygen"}
_KEY_QUERY_TIMEOUT_SECONDS = 10


def require_signing_key(root: Path) -> None:
    """Raise `signing_failed` if git is set to sign in `root`, and its program or key is missing.

    This signs nothing, since that may ask for a passphrase or a touch of a hardware key.
    """
    if _is_signing_enabled(root) and (problem := _describe_signing_problem(root)):
        raise TravisError(
            ErrorCode.SIGNING_FAILED,
            f"commit.gpgSign is set, but {problem}, so the work could not land. Correct that, or "
            "run `git config commit.gpgSign false`.",
        )


def _is_signing_enabled(repository: RepositoryLike) -> bool:
    return try_run_git(repository, "config", "--type=bool", "commit.gpgSign") == "true"


def _describe_signing_problem(root: Path) -> str | None:
    config = read_config(root)
    key_format, key = config.get("gpg.format", "openpgp"), config.get("user.signingkey")
    program = config.get(f"gpg.{key_format}.program")
    if key_format == "openpgp":
        program = program or config.get("gpg.program")
    program = program or _PROGRAM_BY_FORMAT.get(key_format, key_format)
    if not shutil.which(root / os.path.expanduser(program) if "/" in program else program):
        return f"the signing program {program} is not installed"
    if program == "ssh-keygen":
        if not key:
            return None if "gpg.ssh.defaultkeycommand" in config else "user.signingKey is not set"
        is_literal = key.startswith(("key::", "ssh-"))
        if not (is_literal or os.path.exists(root / os.path.expanduser(key))):
            return f"user.signingKey names {key}, which does not exist"
    elif program == "gpg":  # another program may find its key in any way
        identity = commits.build_identity_variables(config)
        key = key or f"{identity['GIT_COMMITTER_NAME']} <{identity['GIT_COMMITTER_EMAIL']}>"
        argv = [program, "--batch", "--list-secret-keys", "--", key]
        with suppress(subprocess.TimeoutExpired):
            result = subprocess.run(argv, capture_output=True, timeout=_KEY_QUERY_TIMEOUT_SECONDS)
            return f"gpg has no secret key for {key}" if result.returncode else None
    return None


def sign_commits(repository: RepositoryLike, commit: str, *retained_commits: str) -> str:
    """Return `commit` as it should be published: signed, with its history, if git is set to sign.

    The history of `retained_commits` and of the remote branches stays as it is. No branch moves.
    A commit is signed only once, so a repeated call returns the same id, and the copy of a
    descendant descends from it. Raise `signing_failed` if the key cannot be used.
    """
    if not _is_signing_enabled(repository):
        return commit
    signed_copies = {
        ref.removeprefix(_SIGNED_REF_PREFIX): signed_copy
        for ref, signed_copy in commits.list_refs(repository, _SIGNED_REF_PREFIX).items()
    }
    signed_copies |= {signed_copy: signed_copy for signed_copy in signed_copies.values()}
    identity_env = commits.get_identity_variables(repository)
    replacements: dict[str, str] = {}
    revisions = (commit, "--not", "--remotes", *retained_commits)
    for original in commits.list_commits(repository, revisions):
        if original not in signed_copies:
            fields = commits.read_commit(repository, original)
            parents = tuple(replacements.get(parent, parent) for parent in fields.parents)
            fields = fields._replace(parents=parents)
            signed_copies[original] = _write_signed_commit(repository, fields, identity_env)
            # Once its branch is deleted, only this ref keeps the original for `audit`.
            commits.update_private_ref(repository, f"unsigned/{original}", original)
            run_git(
                repository, "update-ref", _SIGNED_REF_PREFIX + original, signed_copies[original]
            )
        replacements[original] = signed_copies[original]
    return replacements.get(commit, commit)


def find_signed_copy(repository: RepositoryLike, commit: str) -> str | None:
    """Return the copy that `sign_commits` has made of `commit`, or None. This signs nothing."""
    return find_commit(repository, _SIGNED_REF_PREFIX + commit)


def _write_signed_commit(
    repository: RepositoryLike, fields: commits.CommitFields, identity_env: Mapping[str, str]
) -> str:
    try:
        return commits.write_commit(repository, fields, identity_env, should_sign=True)
    except GitError as error:
        raise TravisError(
            ErrorCode.SIGNING_FAILED,
            f"commit.gpgSign is set, but git cannot sign. Unlock your key or correct "
            f"user.signingKey, and run the command again. {error}",
        ) from None
