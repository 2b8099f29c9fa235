"""Parsing and validation of plans and handoff requests."""

import pytest
from hypothesis import given
from hypothesis import strategies as st

from support.plans import format_plan
from travis.errors import TravisError
from travis.mailbox.records import Budget
from travis.workers.tasks.spec import HandoffRequest, parse_plan


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (
            format_plan({"name": "a", "after": "b"}, {"name": "b", "after": "a"}),
            "line 1: dependency cycle: a -> b -> a",
        ),
        (
            format_plan({"name": "a"}, {"name": "b", "after": "c"}),
            "line 5: b comes after c, which is not a task",
        ),
        (format_plan({"name": "a"}, {"name": "a"}), "line 5: another task is called a"),
        (
            format_plan({"name": "a", "owns": "src/"}, {"name": "b", "owns": "./src/x"}),
            "b and a both own src/x",
        ),
        (format_plan({"name": "a", "check": "x"}), "unknown field `check`. A task may have"),
        (format_plan({"name": "a", "owns": "src/*.py"}), "no wildcard"),
        (format_plan({"name": "a", "attempts": 65}), "<= 64"),
        (format_plan({"name": "a", "prompt": " "}), "some text - at `prompt`"),
        ('[task]\nname = "a"', "double brackets"),
        ("[[tasks]]", "`tasks` is outside"),
        ("[[task]]\nname = a", "line 2"),
        ('[[task]]\nname =\xa0"a"', r"""where it has '\xa0"a"'"""),
        (format_plan({"name": "a"}) + "check_seconds = inf", "at `check_seconds`"),
        (format_plan({"name": "a"}) + "rounds = " + "9" * 5000, "too long"),
    ],
    ids=range(14),
)
def test_invalid_plan_error_names_the_location(text, message):
    with pytest.raises(TravisError) as error_info:
        parse_plan(text, "plan.toml")
    assert message in str(error_info.value)


def test_a_plan_takes_values_as_the_command_line_does():
    task = {"name": "a", "model": "x, y", "check_seconds": "2m", "budget": "$1.5"}
    text = format_plan(task, {"name": "b"}) + 'budget = {seconds = "1h", tokens = 1e6}'
    a, b = parse_plan(text, "p")
    assert (a.model, a.check_seconds, a.budget) == (["x", "y"], 120, Budget(usd=1.5))
    assert b.budget == Budget(tokens=10**6, seconds=3600)


@given(st.lists(st.sets(st.integers(0, 4)), min_size=2, max_size=5))
def test_only_ordered_tasks_may_own_the_same_path(dependency_sets):
    after = [
        {earlier for earlier in dependencies if earlier < index}
        for index, dependencies in enumerate(dependency_sets)
    ]
    text = format_plan(
        *({"name": str(n), "owns": "x", "after": list(map(str, e))} for n, e in enumerate(after))
    )
    if all(index - 1 in after[index] for index in range(1, len(after))):
        assert len(parse_plan(text, "p")) == len(after)
    else:
        with pytest.raises(TravisError, match="both own x"):
            parse_plan(text, "p")


def test_request_fields_become_one_task_spec(tmp_path):
    request = HandoffRequest(task="Fix add.", owns=["./src/"], model="x,y", budget=Budget(usd=2))
    (spec,) = request.build_task_specs(tmp_path)
    assert (spec.name, spec.owns, spec.model) == ("fix-add", ["src"], ["x", "y"])
    assert (spec.budget, spec.mode) == (Budget(usd=2), "supervised")


def test_request_reads_a_plan_relative_to_the_working_directory(tmp_path):
    (tmp_path / "plan.toml").write_text(format_plan({"name": "a"}, {"name": "b"}))
    specs = HandoffRequest(plan_path="plan.toml", full=True).build_task_specs(tmp_path)
    assert [(spec.name, spec.mode) for spec in specs] == [
        ("a", "full_handoff"),
        ("b", "full_handoff"),
    ]
