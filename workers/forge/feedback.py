"""Find the feedback on a pull request that the worker has not seen, and build its prompt."""

from collections.abc import Callable, Container, Sequence
from typing import NamedTuple

from travis.mailbox.pull_requests import CheckState, EventKind
from travis.workers.forge import incoming_text, messages
from travis.workers.forge.interface import Check, Comment, Discussion, Forge, PullRequestSnapshot
from travis.workers.paths import hash_text

# Further discussions go to the next round. Further failed checks are sent without a log.
_MAX_DISCUSSIONS_PER_ROUND, _MAX_LOGS_PER_ROUND = 20, 4
_MAX_LOG_LENGTH, _MAX_CHECK_SUMMARY_LENGTH, _MAX_COMMENT_LENGTH = 8000, 500, 8000
_MAX_HUNK_LINES, _MAX_CONTEXT_COMMENTS = 12, 5
_CHECK_STATES_BY_PRIORITY: tuple[CheckState, ...] = ("failed", "pending", "cancelled", "passed")


class Feedback(NamedTuple):
    """One event. `text` is its part of the prompt."""

    event_id: str
    kind: EventKind
    text: str = ""
    # Set for the event that gets a discussion's reply.
    discussion_id: str | None = None
    comment_url: str | None = None
    reply_number: int | None = None


def derive_event_id(pull_request_id: str, kind: EventKind, *key_parts: str) -> str:
    return f"event_{hash_text('\0'.join([pull_request_id, kind, *key_parts]))[:24]}"


def summarize_checks(checks: Sequence[Check]) -> CheckState | None:
    """Return the overall state, or None if there is no check, which is not a pass."""
    states = {check.state for check in checks}
    return next((state for state in _CHECK_STATES_BY_PRIORITY if state in states), None)


def collect_check_feedback(
    forge: Forge, pull_request_id: str, snapshot: PullRequestSnapshot, handled_ids: Container[str]
) -> list[Feedback]:
    """Return the failed checks of the head commit. A rerun that fails again is the same event."""
    feedback_by_id: dict[str, Feedback] = {}
    is_ci_running = any(check.state == "pending" for check in snapshot.checks)
    for check in snapshot.checks:
        event_id = derive_event_id(pull_request_id, "check", snapshot.head_commit, check.name)
        if check.state != "failed" or event_id in handled_ids or event_id in feedback_by_id:
            continue
        parts = [f"Check: {check.name}", check.summary[:_MAX_CHECK_SUMMARY_LENGTH]]
        if check.job_id and len(feedback_by_id) < _MAX_LOGS_PER_ROUND:
            log = forge.fetch_job_log(check.job_id)
            if log is None and is_ci_running:
                continue  # the log may appear when the workflow ends
            excerpt = log and incoming_text.extract_log_excerpt(log, _MAX_LOG_LENGTH)
            parts.append(excerpt or "The job has no log.")
        text = "\n".join(filter(None, parts))
        block = incoming_text.format_data_block("ci-log", text, 2 * _MAX_LOG_LENGTH)
        feedback_by_id[event_id] = Feedback(event_id, "check", f"A CI check failed:\n{block}")
    return list(feedback_by_id.values())


def collect_comment_feedback(
    has_write_access: Callable[[Comment], bool],
    pull_request_id: str,
    discussions: Sequence[Discussion],
    handled_ids: Container[str],
    last_reply_number: int,
) -> list[Feedback]:
    """Return the new comments of people with write access. Nobody else's text is included."""
    feedback: list[Feedback] = []
    reply_number = last_reply_number

    def get_event_id(comment: Comment) -> str:
        return derive_event_id(pull_request_id, "comment", comment.id)

    for discussion in discussions:
        if reply_number - last_reply_number == _MAX_DISCUSSIONS_PER_ROUND:
            break
        comments = [c for c in discussion.comments if not messages.is_generated_reply(c)]
        seen_comments = [c for c in comments if get_event_id(c) in handled_ids]
        new_comments = [c for c in comments if c not in seen_comments and has_write_access(c)]
        if not new_comments:
            continue
        reply_number += 1
        *earlier_comments, last_comment = new_comments
        text = _format_discussion(discussion, seen_comments, new_comments)
        feedback += [Feedback(get_event_id(comment), "comment") for comment in earlier_comments]
        feedback.append(
            Feedback(
                get_event_id(last_comment),
                "comment",
                f"Review comment {reply_number}:\n{text}",
                discussion.id,
                last_comment.url,
                reply_number,
            )
        )
    return feedback


def _format_discussion(
    discussion: Discussion, seen_comments: Sequence[Comment], new_comments: Sequence[Comment]
) -> str:
    parts = list(map(incoming_text.format_comment, new_comments))
    if discussion.path:
        hunk_lines = discussion.diff_hunk.split("\n")[-_MAX_HUNK_LINES:]
        location = f"{discussion.path}:{discussion.line}" if discussion.line else discussion.path
        parts.append("\n".join([f"This is about {location}", *hunk_lines]))
    # Last, so that the length limit cuts these first.
    parts += [
        f"Earlier, {incoming_text.format_comment(comment)}"
        for comment in seen_comments[-_MAX_CONTEXT_COMMENTS:]
    ]
    return incoming_text.format_data_block("review", "\n\n".join(parts), _MAX_COMMENT_LENGTH)


def build_conflict_feedback(pull_request_id: str, branch_tip: str, base_tip: str) -> Feedback:
    return Feedback(
        derive_event_id(pull_request_id, "conflict", branch_tip, base_tip),
        "conflict",
        f"The base branch has moved, and conflicts with your work. Run `git merge {base_tip}`, "
        "and resolve the conflicts, keeping the intent of both sides. Do not rebase.",
    )


def build_commits_feedback(pull_request_id: str, branch_tip: str, accepted_commit: str) -> Feedback:
    return Feedback(
        derive_event_id(pull_request_id, "commits", branch_tip, accepted_commit),
        "commits",
        "Someone else has added commits to the pull request. First run "
        f"`git merge {branch_tip}`, and keep their changes.",
    )


def format_round_prompt(pull_request_number: int, feedback: Sequence[Feedback]) -> str:
    kinds = {item.kind for item in feedback}
    paragraphs = [
        f"Your work is in pull request #{pull_request_number}, which needs changes.",
        incoming_text.DATA_NOTICE if kinds & {"check", "comment"} else "",
        *(item.text for item in feedback),
        "If your change did not cause a CI failure, say so, and change nothing for it."
        if "check" in kinds
        else "",
        messages.format_answer_instructions() if "comment" in kinds else "",
        "Do not push. Finish again: your work is pushed once it has passed its checks.",
    ]
    return "\n\n".join(filter(None, paragraphs))
