"""Tell a worker which claims about tests it can make, and parse them from its last message."""

import re
from typing import NamedTuple

from travis.mailbox.records import DeclaredTest, WorkerClaims


class _ClaimKind(NamedTuple):
    field_name: str  # of `WorkerClaims` and of the `report` tool
    line_prefix: str  # for an agent without that tool
    description: str


_TEST_CLAIM_KINDS = (
    _ClaimKind("changed_tests", "CHANGED TEST", "each existing test that you changed or removed"),
    _ClaimKind(
        "contradicting_tests",
        "CONTRADICTING TEST",
        "a test that contradicts the request; leave it failing, and do not work around it",
    ),
    _ClaimKind(
        "out_of_scope_failures",
        "OUT OF SCOPE",
        "a test or check that failed before your change, and is outside your task",
    ),
)
_NO_TEST_KIND = _ClaimKind("no_test_reason", "NO TEST", "why no test applies to your change")
_MAX_CLAIMS_PER_KIND = 200


def format_claim_instructions(has_report_tool: bool) -> str:
    if has_report_tool:
        location = "In `report`, give the name and the reason, where it applies:"
        lines = [
            f"- `{kind.field_name}`: {kind.description}"
            for kind in (*_TEST_CLAIM_KINDS, _NO_TEST_KIND)
        ]
    else:
        location = "In your last message, write one such line for each case that applies:"
        lines = [
            f"- `{kind.line_prefix}: <name> -- <reason>` for {kind.description}"
            for kind in _TEST_CLAIM_KINDS
        ]
        lines.append(f"- `{_NO_TEST_KIND.line_prefix}: <reason>` for {_NO_TEST_KIND.description}")
    introduction = (
        "A test or check should fail without your change and pass with it. Change an existing "
        "test only where the request calls for that, and never only to make a check pass."
    )
    return "\n".join([f"{introduction} {location}", *lines])


def parse_claim_lines(text: str) -> WorkerClaims | None:
    """Return the claims in the lines of `text`, or None if there are none."""
    changed_tests, contradicting_tests, out_of_scope_failures = (
        list(map(_parse_declared_test, _find_values(text, kind))) for kind in _TEST_CLAIM_KINDS
    )
    claims = WorkerClaims(
        changed_tests=changed_tests,
        contradicting_tests=contradicting_tests,
        out_of_scope_failures=out_of_scope_failures,
        no_test_reason=next(iter(_find_values(text, _NO_TEST_KIND)), None),
    )
    return None if claims == WorkerClaims() else claims


def _find_values(text: str, kind: _ClaimKind) -> list[str]:
    """Return the text after each `kind.line_prefix`, without Markdown list and emphasis marks."""
    matches = re.findall(rf"(?m)^[-*` \t]*{kind.line_prefix}\**:\**(.*)", text)
    values = (match.replace("`", "").strip() for match in matches)
    # An agent that echoes its prompt repeats the placeholders.
    values = (value for value in values if value and not value.startswith(("<name>", "<reason>")))
    return list(values)[:_MAX_CLAIMS_PER_KIND]


def _parse_declared_test(value: str) -> DeclaredTest:
    test, *reason = re.split(" (?:--|\u2013|\u2014) ", value, maxsplit=1)
    return DeclaredTest(test=test.strip(), reason="".join(reason).strip())
