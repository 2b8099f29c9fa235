import pytest

from support.gate import commit_edit, make_gate_config
from support.handoffs import FIXED_SOURCE, PROJECT_FILES
from travis.mailbox.records import GateFindings
from travis.workers.gate.hidden_checks import HIDDEN_EVIDENCE, apply_hidden_checks
from travis.workers.tasks.prompts import build_retry_prompt


@pytest.mark.parametrize(
    ("status", "expression", "expected_status", "expected_evidence"),
    [
        ("unproven", "calc.add(2, 2) == 4", "verified", [HIDDEN_EVIDENCE]),
        ("unchecked", "calc.add(2, 0) == 2", "unproven", None),
        ("verified", "calc.add(2, 2) == 5", "rejected", None),
    ],
)
async def test_hidden_check_proves_or_rejects_without_being_named(
    tmp_path, status, expression, expected_status, expected_evidence
):
    repo, task, commit = commit_edit(tmp_path, PROJECT_FILES, {"calc.py": FIXED_SOURCE})
    hidden_config = make_gate_config(repo, f"python -B -c 'import calc; assert {expression}'")
    findings = GateFindings(status=status, reason="", base=task.base, commit=commit)
    findings = await apply_hidden_checks(hidden_config, task, findings, str(tmp_path / "worktree"))
    assert (findings.status, findings.evidence) == (expected_status, expected_evidence)
    assert "assert" not in (findings.reason + build_retry_prompt(findings).prompt).lower()
