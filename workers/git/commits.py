"""Create, compare and copy commits."""

import os
import re
from collections.abc import Callable, Iterable, Mapping, Sequence
from pathlib import Path
from tempfile import TemporaryFile
from typing import NamedTuple

from travis.git import (
    NO_GIT_TRANSPORT_ENV,
    Repository,
    RepositoryLike,
    join_nul_paths,
    run_git,
    run_git_bytes,
    try_run_git,
)
from travis.workers.git.config import read_config

PRIVATE_REF_PREFIX = "refs/travis234/"
_AUTHOR_PATTERN = re.compile(r"(.*?) ?<(.*)> (\d+ [+-]\d+)")
_FETCH_CONFIG = (
    "protocol.file.allow=always",
    "protocol.version=2",  # serves a commit that no ref points to
    "fetch.fsckObjects=true",
    "fetch.writeCommitGraph=false",
)
_FETCH_OPTIONS = (
    "--quiet",
    "--no-tags",
    "--no-write-fetch-head",
    "--no-auto-gc",
    "--no-recurse-submodules",
)


class CommitFields(NamedTuple):
    tree: str
    parents: tuple[str, ...]
    author: str  # as stored: `NAME <EMAIL> SECONDS ZONE`
    encoding: str
    message: bytes


def get_identity_variables(repository: RepositoryLike) -> dict[str, str]:
    """Return the GIT_AUTHOR_* and GIT_COMMITTER_* variables: the user's, or Travis's defaults."""
    return build_identity_variables(read_config(repository))


def build_identity_variables(settings: Mapping[str, str]) -> dict[str, str]:
    name, email = settings.get("user.name"), settings.get("user.email")
    values = {"NAME": name or "Travis", "EMAIL": email or "travis@localhost"}
    defaults = {
        f"GIT_{role}_{field}": value
        for role in ("AUTHOR", "COMMITTER")
        for field, value in values.items()
    }
    return {variable: os.environ.get(variable, value) for variable, value in defaults.items()}


def get_commit_diff(repository: RepositoryLike, base: str, commit: str, *options: str) -> bytes:
    """Return the patch from `base` to `commit`, in a format that ignores the user's settings."""
    format_args = ("--no-color", "--no-ext-diff", "--no-textconv")
    prefix_args = ("--src-prefix=a/", "--dst-prefix=b/")
    return run_git_bytes(repository, "diff", *format_args, *prefix_args, *options, base, commit)


def commit_tree(
    repository: RepositoryLike,
    tree: str,
    parents: Iterable[str],
    message: str,
    identity_env: Mapping[str, str] | None = None,
) -> str:
    """Create a commit of `tree` without moving any ref, and return its id."""
    parent_args = [arg for parent in parents for arg in ("-p", parent)]
    return run_git(
        repository,
        *("commit-tree", "--no-gpg-sign", *parent_args, tree),
        stdin=message.replace("\0", "").encode(errors="replace"),
        env=identity_env or get_identity_variables(repository),
    )


def read_commit(repository: RepositoryLike, commit: str) -> CommitFields:
    header, _, message = run_git_bytes(repository, "cat-file", "commit", commit).partition(b"\n\n")
    entries = [line.partition(" ")[::2] for line in os.fsdecode(header).split("\n")]
    values, parents = dict(entries), tuple(value for name, value in entries if name == "parent")
    encoding = values.get("encoding", "UTF-8")
    return CommitFields(values["tree"], parents, values["author"], encoding, message)


def write_commit(
    repository: RepositoryLike,
    fields: CommitFields,
    identity_env: Mapping[str, str],
    should_sign: bool = False,
) -> str:
    """Create a commit with `fields` and the committer in `identity_env`, and return its id."""
    env = dict(identity_env)
    if (author := _AUTHOR_PATTERN.fullmatch(fields.author)) and author[1]:
        name, email, date = author.groups()
        env |= {"GIT_AUTHOR_NAME": name, "GIT_AUTHOR_EMAIL": email, "GIT_AUTHOR_DATE": f"@{date}"}
    git_args = (
        *("-c", f"i18n.commitEncoding={fields.encoding}", "commit-tree", fields.tree),
        "--gpg-sign" if should_sign else "--no-gpg-sign",
        *(*("-p", parent) for parent in fields.parents),
    )
    return run_git(repository, *git_args, stdin=fields.message, env=env)


def rewrite_history(
    repository: RepositoryLike,
    revisions: Sequence[str],
    edit_commit: Callable[[str, CommitFields], CommitFields],
    identity_env: Mapping[str, str],
) -> str:
    """Apply `edit_commit` to each commit in the range `revisions`, whose first item is its tip.

    Return the new tip. A commit keeps its id unless it or an ancestor changes. No ref moves.
    """
    replacements: dict[str, str] = {}
    for commit in list_commits(repository, revisions):
        fields = read_commit(repository, commit)
        parents = tuple(replacements.get(parent, parent) for parent in fields.parents)
        if (new_fields := edit_commit(commit, fields)._replace(parents=parents)) != fields:
            replacements[commit] = write_commit(repository, new_fields, identity_env)
    return replacements.get(revisions[0], revisions[0])


def list_commits(repository: RepositoryLike, revisions: Sequence[str]) -> list[str]:
    """Return the commits in the range `revisions`, each after its parents."""
    return run_git(repository, "rev-list", "--topo-order", "--reverse", *revisions, "--").split()


def get_commit_message(repository: RepositoryLike, commit: str) -> str:
    return run_git(repository, "log", "-1", "--no-show-signature", "--format=%B", commit)


def fetch_commit(repository: RepositoryLike, source_directory: Path, commit: str) -> None:
    """Copy `commit` from the repository at `source_directory`, which may be untrusted.

    Git runs nothing that the source configures, and validates and rehashes every object.
    """
    config_args = [arg for setting in _FETCH_CONFIG for arg in ("-c", setting)]
    fetch_args = ("fetch", *_FETCH_OPTIONS, str(source_directory), commit)
    env = {"GIT_ALLOW_PROTOCOL": "file", "GIT_NO_LAZY_FETCH": "1"}
    run_git(repository, *config_args, *fetch_args, env=env)


def copy_commit(
    source: Repository, target: RepositoryLike, commit: str, shared_commit: str
) -> None:
    """Copy `commit` from `source`, which is untrusted and reads the objects of `target`.

    `shared_commit` is a commit of `target`, whose history is not searched. These are the steps of
    a fetch without its negotiation: each object is rehashed and validated, and none may be missing.
    """
    revisions = f"{commit}\n^{shared_commit}\n".encode()
    pack_options = ("--revs", "--local", "--non-empty", "--missing=allow-any", "--window=0")
    with TemporaryFile(dir=source.cwd) as pack:
        pack_args = ("pack-objects", "--quiet", "--stdout", *pack_options)
        run_git_bytes(source, *pack_args, stdin=revisions, output_file=pack)
        if os.fstat(pack.fileno()).st_size:
            pack.seek(0)
            run_git_bytes(target, "index-pack", "--stdin", "--fsck-objects", stdin=pack)
    check_args = ("rev-list", "--objects", "--quiet", "--missing=allow-promisor", "--stdin")
    run_git(target, *check_args, stdin=revisions, env=NO_GIT_TRANSPORT_ENV)


def restore_paths(
    repository: RepositoryLike,
    source: str,
    paths: Iterable[str],
    *location_args: str,
    env: Mapping[str, str],
) -> None:
    """Set `paths` to their content in the revision `source`, removing those that it lacks."""
    if pathspecs := join_nul_paths(list(paths)):
        stdin_args = ("--pathspec-from-file=-", "--pathspec-file-nul")
        restore_args = ("restore", f"--source={source}", *location_args, *stdin_args)
        run_git(repository, *restore_args, stdin=pathspecs, env=env)


def update_private_ref(repository: RepositoryLike, name: str, commit: str) -> None:
    """Keep `commit` from garbage collection without putting it on a branch."""
    run_git(repository, "update-ref", PRIVATE_REF_PREFIX + name, commit)


def is_ancestor(repository: RepositoryLike, ancestor: str, descendant: str) -> bool:
    return try_run_git(repository, "merge-base", "--is-ancestor", ancestor, descendant) is not None


def list_refs(repository: RepositoryLike, *prefixes: str) -> dict[str, str]:
    """Return the object id of each ref under `prefixes`, or of every ref."""
    output = run_git(repository, "for-each-ref", "--format=%(refname) %(objectname)", *prefixes)
    return parse_refs(output)


def parse_refs(text: str) -> dict[str, str]:
    """Return the object id of each ref in `text`, whose lines are `NAME ID`."""
    return dict(line.split(" ") for line in text.split("\n") if line)
