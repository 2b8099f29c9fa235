"""Read a commit's files as the user's checkout would have them: sparse, and filtered."""

import os
import re
from collections.abc import Sequence
from pathlib import Path
from tempfile import TemporaryDirectory

from travis.git import (
    NO_GIT_CONFIG_ENV,
    NO_GIT_TRANSPORT_ENV,
    GitError,
    Repository,
    join_nul_paths,
    run_git,
    split_nul_paths,
    try_run_git,
)
from travis.workers.git.config import ConfigEntry, format_settings, is_partial_clone

# A file whose object the user has not downloaded stays a pointer, as in the user's checkout.
KEEP_LFS_POINTERS_ARGS = ("-c", "lfs.skipDownloadErrors=true")


def prepare_partial_checkout(
    source: str, user_config: Sequence[ConfigEntry], directory: Path, commit: str
) -> None:
    """If `source` is a partial clone, let its clone in `directory` check out `commit` offline.

    The clone gets the user's sparse-checkout patterns, and the files that `commit` changes.
    """
    if not is_partial_clone(user_config):
        return
    # This downloads, in one request, both versions of each changed file that `source` lacks.
    diff_args = ("diff", "-z", "--no-renames", "--no-ext-diff", "--no-textconv")
    try_run_git(source, *diff_args, "--numstat", "HEAD", commit, env={"GIT_TERMINAL_PROMPT": "0"})
    # With a promisor remote, git accepts that objects are missing. This one has no URL.
    run_git(directory, "config", "remote.travis234-source.promisor", "true")
    list_args = ("-c", "core.sparseCheckoutCone=false", "sparse-checkout", "list")
    if patterns := try_run_git(source, *list_args):
        changed_paths = try_run_git(source, *diff_args, "--name-only", f"HEAD...{commit}") or ""
        for path in split_nul_paths(changed_paths):
            patterns += "\n/" + re.sub(r"[\\*?\[ ]", r"\\\g<0>", path).replace("\n", "?")
        set_args = ("sparse-checkout", "set", "--no-cone", "--stdin")
        run_git(directory, *set_args, stdin=os.fsencode(patterns), env=NO_GIT_CONFIG_ENV)


def search_files(repository: str, commit: str, text: str) -> list[str]:
    """Return the text files of `commit` that contain `text`. Nothing is downloaded for this."""
    grep_args = (
        "grep",
        "-l",
        "-z",
        "-I",
        "-F",
        "--no-color",
        "--no-recurse-submodules",
        "-e",
        text,
    )
    try:
        output = run_git(repository, *grep_args, commit, "--", env=NO_GIT_TRANSPORT_ENV)
    except GitError as error:  # there is no match, or a partial clone lacks a file
        if "promisor" not in str(error):
            return []
        with TemporaryDirectory() as directory:
            env = NO_GIT_TRANSPORT_ENV | {"GIT_INDEX_FILE": f"{directory}/index"}
            entries = join_nul_paths(_list_downloaded_entries(repository, commit))
            run_git(repository, "update-index", "-z", "--index-info", stdin=entries, env=env)
            output = try_run_git(repository, *grep_args, "--cached", env=env) or ""
    return [entry.removeprefix(f"{commit}:") for entry in split_nul_paths(output)]


def _list_downloaded_entries(repository: str, commit: str) -> list[str]:
    list_args = ("rev-list", "--objects", "--quiet", "--missing=print", f"{commit}^{{tree}}")
    missing_ids = set(run_git(repository, *list_args).replace("?", "").split())
    entries = split_nul_paths(run_git(repository, "ls-tree", "-r", "-z", commit))
    return [entry for entry in entries if entry.split()[2] not in missing_ids]


def apply_filters(clone: Repository, user_config: Sequence[ConfigEntry]) -> None:
    """Check out again, with the user's filters such as Git LFS, the files that have a filter.

    `clone` runs git in the sandbox, since a filter may run the project's code.
    """
    settings = [(key, value) for _, key, value in user_config if key.startswith("filter.")]
    if not settings:
        return
    list_args = ("ls-files", "-z", "-t", "--cached", "--modified", "--", ":(exclude,attr:!filter)")
    list_env = NO_GIT_CONFIG_ENV | {"GIT_LITERAL_PATHSPECS": "0"}
    entries = split_nul_paths(run_git(clone.cwd, *list_args, env=list_env))
    edited_paths = {entry[2:] for entry in entries if not entry.startswith("H")}
    paths = [
        path
        for entry in entries
        if (path := entry[2:]) not in edited_paths
        and (clone.cwd / path).is_file(follow_symlinks=False)
    ]
    with (clone.cwd / ".git/config").open("ab") as config_file:
        config_file.write(format_settings(settings))
    for path in paths:
        (clone.cwd / path).unlink()  # git does not write a file that is up to date
    if paths:
        checkout_args = (*KEEP_LFS_POINTERS_ARGS, "checkout-index", "--index", "-z", "--stdin")
        run_git(clone, *checkout_args, stdin=join_nul_paths(paths))
