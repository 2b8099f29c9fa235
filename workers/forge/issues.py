"""Turn an issue into a task's prompt."""

import re
from collections.abc import Callable, Sequence
from pathlib import Path

from msgspec.structs import replace

from travis.error_codes import ErrorCode
from travis.errors import TravisError, require
from travis.mailbox.pull_requests import ForgeRemote
from travis.text import format_count
from travis.workers.forge import incoming_text, preflight
from travis.workers.forge.github import open_forge
from travis.workers.forge.interface import Comment, Issue
from travis.workers.forge.remotes import HOST_PATTERN, REPOSITORY_PATTERN
from travis.workers.tasks.spec import DEFAULT_TASK_NAME, TaskSpec, derive_task_name

_NUMBER_PATTERN = r"(?P<number>[1-9][0-9]{0,8})"
_URL_PATTERN = re.compile(
    rf"(?:https?://)?(?:www\.)?(?P<host>{HOST_PATTERN})/(?P<repository>{REPOSITORY_PATTERN})"
    rf"/issues/{_NUMBER_PATTERN}/?(?:[?#].*)?"
)
_MAX_BODY_LENGTH, _MAX_COMMENT_LENGTH, _MAX_TOTAL_COMMENT_LENGTH = 40_000, 10_000, 50_000


def parse_issue_reference(reference: str, remote: ForgeRemote) -> tuple[str, int]:
    """Return (OWNER/NAME, number) for `reference`: a number in `remote`'s repository, or a URL."""
    if match := re.fullmatch(f"#?{_NUMBER_PATTERN}", reference.strip()):
        return remote.repository, int(match["number"])
    if not (match := _URL_PATTERN.fullmatch(reference.strip())):
        raise TravisError(
            ErrorCode.INVALID_REQUEST,
            f"The issue must be a number, or a URL such as https://{remote.host}/"
            f"{remote.repository}/issues/412; got {reference[:200]!r}.",
        )
    # gh would send an enterprise token to whichever host is named.
    require(
        match["host"].lower() == remote.host,
        ErrorCode.INVALID_REQUEST,
        f"The issue is on {match['host']}, but the remote {remote.name!r} is on {remote.host}.",
    )
    return match["repository"], int(match["number"])


def expand_issues(
    task_specs: Sequence[TaskSpec],
    root: Path,
    base_revision: str,
    is_model_initiated: bool,
    warn: Callable[[str], object],
) -> list[TaskSpec]:
    """Return `task_specs` with each issue's text added to `prompt`, and its URL as `issue`."""
    remote, _ = preflight.find_upstream(root, base_revision)

    def expand_issue(task_spec: TaskSpec, reference: str) -> TaskSpec:
        repository, number = parse_issue_reference(reference, remote)
        require(
            not is_model_initiated or repository.lower() == remote.repository.lower(),
            ErrorCode.NEEDS_PERSON,
            f"Only the user can hand off an issue outside {remote.repository}.",
        )
        forge = open_forge(remote.host, repository)
        issue = forge.fetch_issue(number)
        comments = list(filter(forge.has_write_access, issue.comments))
        if not issue.is_open:
            warn(f"Issue #{number} is closed.")
        if omitted_count := len(issue.comments) - len(comments):
            warn(
                f"Left out {format_count(omitted_count, 'comment')} on issue #{number} from "
                "accounts that are not known to have write access."
            )
        name = task_spec.name
        if len(task_specs) == 1 and name == DEFAULT_TASK_NAME:
            name = derive_task_name(f"{number} {issue.title}")
        prompt = format_issue_prompt(issue, comments, task_spec.prompt)
        return replace(task_spec, name=name, prompt=prompt, issue=issue.url)

    return [expand_issue(spec, spec.issue) if spec.issue else spec for spec in task_specs]


def format_issue_prompt(issue: Issue, comments: Sequence[Comment], request: str) -> str:
    """Return the prompt for `issue`. `request` is the user's own text, and may be empty."""
    issue_text = f"Title: {issue.title}\n\n{incoming_text.remove_html_comments(issue.body)}"
    comment_blocks: list[str] = []
    for index, comment in enumerate(reversed(comments)):
        text = incoming_text.format_comment(comment)
        block = incoming_text.format_data_block("comment", text, _MAX_COMMENT_LENGTH)
        if sum(map(len, comment_blocks)) + len(block) > _MAX_TOTAL_COMMENT_LENGTH:
            omitted_text = format_count(len(comments) - index, "earlier comment")
            comment_blocks.append(f"[{omitted_text} omitted]")
            break
        comment_blocks.append(block)
    introduction = (
        f"{request.strip()}\n\nThis task is for issue #{issue.number}."
        if request.strip()
        else f"Resolve issue #{issue.number}."
    )
    return "\n\n".join(
        [
            f"{introduction} Its text follows, from {issue.url}.",
            incoming_text.DATA_NOTICE,
            incoming_text.format_data_block("issue", issue_text, _MAX_BODY_LENGTH),
            *reversed(comment_blocks),
        ]
    )
