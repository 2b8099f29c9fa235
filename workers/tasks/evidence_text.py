"""Format the evidence of a verdict, for `status`, the dashboard, the chat and models."""

from collections.abc import Sequence

from travis.mailbox.records import (
    BrokenTest,
    Contribution,
    DeclaredTest,
    MutationResult,
    WorkerClaims,
)
from travis.text import format_count, format_name_list
from travis.workers.tasks.baseline_failures import format_base_failure
from travis.workers.tasks.views import TaskView
lazy from travis.workers.tasks.contributions import format_agent_name

_MAX_EXCERPT_LINES = 20
_MAX_LISTED_ITEMS = 10


def describe_evidence(view: TaskView) -> dict[str, list[str]]:
    """Return the non-empty lines of text under each label. Hidden checks are not included."""
    sections = {
        "Proof": [f"fails without the change: {format_name_list(view.proof)}"]
        if view.proof
        else [],
        "Mutants": [format_mutation_result(view.mutation)] if view.mutation else [],
        "On base": list(map(format_base_failure, view.base_failures)),
        "Provider": [view.wait.message] if view.wait else [],
        "Work by": list(map(_format_contribution, view.contributions)),
        "Flaky": [f"`{command}` both failed and passed" for command in view.flaky_checks],
        "Hunks": [
            *(f"`{hunk.command}` needs this change to {hunk.path}:", *_indent_excerpt(hunk.diff))
            for hunk in view.decisive_hunks[:_MAX_LISTED_ITEMS]
        ],
        "Old tests": [*_format_broken_test(test) for test in view.broken_tests[:_MAX_LISTED_ITEMS]],
        "Claims": _format_claims(view.claims) if view.claims else [],
        "Review": [
            f"{note.text} ({f'confirmed: {note.test} fails' if note.test else 'not confirmed'})"
            for note in view.review_notes or ()
        ],
    }
    if view.review_notes == []:
        sections["Review"] = ["no findings"]
    return {label: lines for label, lines in sections.items() if lines}


def describe_forge_links(view: TaskView) -> dict[str, list[str]]:
    """Return the lines of text about the task's issue and pull request, under their labels."""
    sections = {"Issue": [view.issue]} if view.issue else {}
    return sections | ({"PR": view.pull_request.format_lines()} if view.pull_request else {})


def _format_contribution(contribution: Contribution) -> str:
    details = (
        [format_count(contribution.usage.tokens, "token")] if contribution.usage.tokens else []
    )
    if contribution.files is not None:
        details.append(f"changed {format_name_list(contribution.files, 5) or 'no file'}")
    if contribution.end_reason:
        details.append(f"stopped: {contribution.end_reason}")
    return f"{format_agent_name(contribution.agent, contribution.model)}: {'; '.join(details)}"


def format_mutation_result(mutation: MutationResult) -> str:
    """Return a summary such as "tests catch 7 of 9; not `pager.py:41`"."""
    tested_count = mutation.killed_count + len(mutation.survivors)
    parts = [f"tests catch {mutation.killed_count} of {tested_count}"] if tested_count else []
    if mutation.survivors:
        locations = (f"`{mutant.path}:{mutant.line}`" for mutant in mutation.survivors)
        parts.append(f"not {format_name_list(list(dict.fromkeys(locations)))}")
    if mutation.untested_count:
        parts.append(f"{format_count(mutation.untested_count, 'mutant')} not run in the time limit")
    return "; ".join(parts) or "the change has no mutants"


def _indent_excerpt(text: str) -> list[str]:
    lines = text.strip("\n").splitlines()
    if (omitted_count := len(lines) - _MAX_EXCERPT_LINES) > 0:
        lines[_MAX_EXCERPT_LINES:] = [f"({format_count(omitted_count, 'more line')})"]
    return [f"  {line}" for line in lines]


def _format_broken_test(test: BrokenTest) -> list[str]:
    return [
        f"{test.name} fails in its old form:",
        *_indent_excerpt(test.output),
        f"The worker's edit ({test.reason or 'no reason given'}):",
        *_indent_excerpt(test.diff),
    ]


def _format_claims(claims: WorkerClaims) -> list[str]:
    def format_tests(label: str, tests: Sequence[DeclaredTest]) -> list[str]:
        return [f"{label}: {test.test} ({test.reason or 'no reason given'})" for test in tests]

    return [
        *format_tests("changed", claims.changed_tests),
        *format_tests("contradicts the request", claims.contradicting_tests),
        *format_tests("out of scope", claims.out_of_scope_failures),
        *([f"no test applies: {claims.no_test_reason}"] if claims.no_test_reason else []),
    ]
