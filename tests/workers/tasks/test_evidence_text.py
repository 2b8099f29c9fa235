import msgspec
import pytest

from travis.mailbox.records import (
    BrokenTest,
    BudgetUsage,
    CheckResult,
    Hunk,
    Mutant,
    MutationResult,
)
from travis.ui.cli.task_report import print_task
from travis.workers.coordinator.formatting import format_task_status
from travis.workers.tasks.evidence_text import format_mutation_result
from travis.workers.tasks.views import TaskView

SURVIVOR = Mutant(path="pager.py", line=41, description="+ to -")
VIEW = TaskView(
    run_id="run_1",
    task_id="task_1",
    name="pager",
    objective="Fix it.",
    state="needs_review",
    verdict="needs_review",
    accepted=False,
    landed=False,
    after=[],
    prompt_count=1,
    prompt_limit=4,
    usage=BudgetUsage(),
    created_at="2027-01-01T00:00:00.000Z",
)


@pytest.mark.parametrize(
    ("mutation", "expected"),
    [
        (
            MutationResult(killed_count=7, survivors=[SURVIVOR] * 2),
            "tests catch 7 of 9; not `pager.py:41`",
        ),
        (MutationResult(killed_count=2), "tests catch 2 of 2"),
        (MutationResult(killed_count=0, untested_count=3), "3 mutants not run in the time limit"),
    ],
)
def test_mutation_result_names_the_surviving_lines(mutation, expected):
    assert format_mutation_result(mutation) == expected


def test_user_and_model_see_hunks_and_broken_tests_but_only_the_user_sees_hidden_checks(capsys):
    hidden_check = CheckResult(
        command="hidden-command", passed=False, exit_code=1, seconds=0, output="hidden-output"
    )
    view = msgspec.structs.replace(
        VIEW,
        decisive_hunks=[Hunk(command="mypy", path="a.py", diff="+x = 1  # type: ignore")],
        broken_tests=[BrokenTest(name="test_a", output="2 != 3", diff="+assert 2", reason="new")],
        flaky_checks=["make test"],
        hidden_checks=[hidden_check],
    )
    print_task(view)
    user_text, model_text = capsys.readouterr().out, format_task_status(view)
    for expected in ("# type: ignore", "test_a", "2 != 3", "+assert 2", "(new)", "`make test`"):
        assert expected in user_text and expected in model_text
    assert "hidden-command" in user_text and "hidden-output" in user_text
    assert "hidden-" not in model_text
