import random

import pytest

from travis.mailbox.records import DeclaredTest, WorkerClaims
from travis.workers.tasks.claims import format_claim_instructions, parse_claim_lines


def test_claim_lines_are_parsed_with_or_without_markdown():
    text = (
        "Done.\n- **CHANGED TEST:** `a.py::test_a` -- the format is new -- see above\n"
        "CONTRADICTING TEST: test_b \u2014 it expects 3\nOUT OF SCOPE: make lint\nNO TEST: a rename"
    )
    assert parse_claim_lines(text) == WorkerClaims(
        changed_tests=[DeclaredTest(test="a.py::test_a", reason="the format is new -- see above")],
        contradicting_tests=[DeclaredTest(test="test_b", reason="it expects 3")],
        out_of_scope_failures=[DeclaredTest(test="make lint", reason="")],
        no_test_reason="a rename",
    )


@pytest.mark.parametrize(
    "text", ["", "There is NO TEST: none.", "NO TEST:", format_claim_instructions(False)]
)
def test_other_text_has_no_claims(text):
    assert parse_claim_lines(text) is None


def test_instructions_name_every_field_of_the_claims():
    assert all(name in format_claim_instructions(True) for name in WorkerClaims.__struct_fields__)


def test_random_text_never_yields_a_claim_without_a_name():
    generator = random.Random(1)
    tokens = ["CHANGED TEST:", "NO TEST", ":", " -- ", "`", "*", "\n", " ", "x", "\0"]
    for _ in range(2000):
        claims = parse_claim_lines("".join(generator.choices(tokens, k=8))) or WorkerClaims()
        assert all(test.test for test in claims.changed_tests)
