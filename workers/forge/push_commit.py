"""Build the commit that is pushed for an accepted commit. Both have the same tree."""

import os
from collections.abc import Sequence
from pathlib import Path

from travis.error_codes import ErrorCode
from travis.errors import require
from travis.git import run_git, split_nul_paths, try_run_git
from travis.redact import process_redactor
from travis.text import format_name_list
from travis.workers.forge.outgoing_text import remove_side_effects
from travis.workers.git.commits import commit_tree, get_commit_message, is_ancestor
from travis.workers.git.signatures import sign_commits


def build_push_commit(
    root: Path,
    accepted_commit: str,
    base_tip: str,
    branch_tip: str | None,
    whole_message: str,
    closed_issue: str | None,
) -> str:
    """Return a commit with the tree of `accepted_commit` that descends from `branch_tip`.

    The worker's commits are kept if they extend the branch and are safe to publish.
    Otherwise one new commit holds the difference. `whole_message` describes the whole change.
    `closed_issue` is the only issue that a message may close.
    Raise `forge_refused` if a file of `accepted_commit` would publish a known secret.
    """
    published_tips = [base_tip, *([branch_tip] if branch_tip else [])]
    log_args = ("log", "--no-show-signature", "--format=%B", accepted_commit, "--not")
    new_messages = run_git(root, *log_args, *published_tips, "--")
    secrets = _find_unpublished_secrets(root, accepted_commit, published_tips)
    secret_paths = [*_list_paths_containing(root, secret, [accepted_commit]) for secret in secrets]
    require(
        not secret_paths,
        ErrorCode.FORGE_REFUSED,
        f"Nothing was pushed, because {format_name_list(secret_paths)} would publish a credential "
        "from your environment or dotenv files. Have it removed with `travis234 reply ID`.",
    )
    if not secrets and remove_side_effects(new_messages, closed_issue) == new_messages:
        signed_commit = sign_commits(root, accepted_commit, *published_tips)
        if branch_tip is None or is_ancestor(root, branch_tip, signed_commit):
            return signed_commit
    tree = _get_tree(root, accepted_commit)
    merge_base = run_git(root, "merge-base", base_tip, accepted_commit)
    if branch_tip is None:
        parents, message = [merge_base], whole_message
    else:
        has_base = is_ancestor(root, merge_base, branch_tip)
        if has_base and _get_tree(root, branch_tip) == tree:
            return branch_tip
        parents = [branch_tip] if has_base else [branch_tip, merge_base]
        message = get_commit_message(root, accepted_commit)
    commit = commit_tree(root, tree, parents, remove_side_effects(message, closed_issue))
    return sign_commits(root, commit, *published_tips)


def _find_unpublished_secrets(root: Path, commit: str, published_tips: Sequence[str]) -> list[str]:
    """Return the known secrets in the new history of `commit` that `published_tips` lack."""
    log_args = ("log", "--format=", "--no-show-signature", "--no-ext-diff", "--no-textconv")
    patch_options = ("--patch", "--cc", "--text", "--no-color", "--unified=0")
    patches = run_git(root, *log_args, *patch_options, commit, "--not", *published_tips, "--")
    return [
        secret
        for secret in process_redactor.find_secrets(patches)
        if not _list_paths_containing(root, secret, published_tips)
    ]


def _list_paths_containing(root: Path, text: str, commits: Sequence[str]) -> list[str]:
    grep_args = ("grep", "--fixed-strings", "--files-with-matches", "-z", "--no-color", "-f", "-")
    output = try_run_git(root, *grep_args, *commits, "--", stdin=os.fsencode(text)) or ""
    return [name.partition(":")[2] for name in split_nul_paths(output)]


def _get_tree(root: Path, commit: str) -> str:
    return run_git(root, "rev-parse", f"{commit}^{{tree}}")
