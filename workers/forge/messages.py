"""Build the body of a pull request, and the replies to its review comments. There is no I/O."""

import re
from collections.abc import Iterable, Sequence

from travis.mailbox.records import BudgetUsage
from travis.text import format_count, format_name_list, truncate_to_line
from travis.workers.forge.interface import Comment
from travis.workers.forge.outgoing_text import (
    format_code_span,
    sanitize_markdown,
    sanitize_title,
)
from travis.workers.tasks.evidence_text import format_mutation_result
from travis.workers.tasks.views import TaskView

_MARKER_PREFIX = "<!-- travis234:"
_ANSWER_PATTERN = re.compile(r"(?m)^[-* \t]*REPLY (\d{1,6})\**:\**(.*)\n?")
# With escapes, the body stays under GitHub's limit of 65,536 characters.
_MAX_TITLE_LENGTH, _MAX_SUMMARY_LENGTH, _MAX_LINE_LENGTH, _MAX_LISTED_CHECKS = 200, 8000, 500, 20
_MAX_ANSWER_LENGTH = 2000
_MAX_BODY_LENGTH = 60_000
_VERDICT_MEANINGS = {
    "verified": "every check passes on a clean checkout, and the evidence below fails without "
    "the change",
    "unproven": "every check passes on a clean checkout, but none fails without the change",
    "unchecked": "the task has no checks, so nothing was run",
}


def format_title(view: TaskView, closed_issue: str | None) -> str:
    title = truncate_to_line(view.title or view.name, _MAX_TITLE_LENGTH)
    return sanitize_title(title, closed_issue)


def format_issue_reference(issue_url: str, repository: str) -> str:
    """Return how a pull request in `repository` refers to the issue at `issue_url`."""
    owner, name, _, number = issue_url.split("/")[-4:]
    prefix = "" if f"{owner}/{name}".lower() == repository.lower() else f"{owner}/{name}"
    return f"{prefix}#{number}"


def format_body(
    view: TaskView, commit: str, issue_link: str | None, dependency_numbers: Sequence[int]
) -> str:
    """Return the body for the accepted task `view`, pushed as `commit`. It omits hidden checks."""
    summary = _ANSWER_PATTERN.sub("", view.body or view.summary or "").strip()
    numbers = ", ".join(f"#{number}" for number in dependency_numbers)
    paragraphs = [
        sanitize_markdown(summary[:_MAX_SUMMARY_LENGTH]),
        issue_link,
        numbers and f"This includes the changes of {numbers}, which should be merged first.",
        "### Evidence",
        f"The description above is the worker's own. The gate of Travis tested {commit}:",
        "\n".join(f"- {line}" for line in _list_evidence(view)),
    ]
    return "\n\n".join(filter(None, paragraphs))[:_MAX_BODY_LENGTH]


def _list_evidence(view: TaskView) -> list[str]:
    def format_code(text: str) -> str:
        return format_code_span(truncate_to_line(text, _MAX_LINE_LENGTH))

    lines = [f"Verdict: {_describe_verdict(view)}"]
    for check in view.checks[:_MAX_LISTED_CHECKS]:
        test_count = f" ({format_count(check.tests_passed, 'test')})" if check.tests_passed else ""
        outcome = "passed" if check.passed else "**failed**"
        lines.append(f"Check {format_code(check.command)} {outcome}{test_count}")
    if view.proof:
        lines.append(
            f"Fails without the change: {format_name_list([*map(format_code, view.proof)])}"
        )
    if view.mutation:
        lines.append(f"Mutants: {sanitize_markdown(format_mutation_result(view.mutation))}")
    return [*lines, f"Cost: {_format_cost(view.usage)}"]


def _describe_verdict(view: TaskView) -> str:
    if not view.is_accepted_by_user:
        return f"`{view.verdict}`: {_VERDICT_MEANINGS[str(view.verdict)]}."
    # The reason for a failed hidden check must not be published.
    has_hidden_failure = any(not check.passed for check in view.hidden_checks)
    reason = "" if has_hidden_failure else truncate_to_line(view.reason or "", _MAX_LINE_LENGTH)
    return f"`{view.verdict}`, then accepted by a person. {sanitize_markdown(reason)}".rstrip()


def _format_cost(usage: BudgetUsage) -> str:
    tokens = format_count(usage.tokens, "token")
    return f"\\${usage.usd:.2f}, {tokens}" if usage.cost_known else f"{tokens}, price unknown"


def format_answer_instructions() -> str:
    return (
        "Answer each numbered comment with one line, `REPLY <number>: <answer>`, in the `evidence` "
        "of your report, or in your last message if you have no `report` tool. The answer is "
        "posted in public. If you disagree with a comment, give the reason there."
    )


def find_answer(worker_texts: Iterable[str], reply_number: int) -> str | None:
    """Return the worker's last answer to the comment `reply_number` in `worker_texts`."""
    answers = {
        int(number): answer.strip()
        for text in worker_texts
        for number, answer in _ANSWER_PATTERN.findall(text)
    }
    return answers.get(reply_number)


def format_marker(event_id: str) -> str:
    """Return the hidden first line by which the reply to `event_id` is found after a crash."""
    return f"{_MARKER_PREFIX}{event_id} -->"


def is_generated_reply(comment: Comment) -> bool:
    """Return whether Travis posted `comment`. It shares the user's account."""
    return comment.body.startswith(_MARKER_PREFIX)


def format_reply(
    event_id: str, comment_url: str, answer: str | None, view: TaskView, commit: str | None
) -> str:
    """Return the reply to a comment. `commit` is None if the worker changed nothing."""
    acceptance = ", then accepted by a person" if view.is_accepted_by_user else ""
    outcome = f"pushed {commit} (`{view.verdict}`{acceptance})" if commit else "changed nothing"
    paragraphs = [
        format_marker(event_id),
        answer and sanitize_markdown(truncate_to_line(answer, _MAX_ANSWER_LENGTH)),
        f"Travis sent [the comment]({comment_url}) to its worker, and {outcome}.",
    ]
    return "\n\n".join(filter(None, paragraphs))
