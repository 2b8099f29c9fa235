"""The proof, hidden check and review options of a new run, without starting it."""

import msgspec
import pytest

from support import commit_files, save_settings, write_files
from travis.error_codes import ErrorCode
from travis.errors import TravisError
from travis.mailbox.records import LaunchConfig, Task, TaskDefinition
from travis.workers.conductor.scheduler import TaskSnapshot, get_next_step, select_best_attempt
from travis.workers.config import OrchestrationSettings
from travis.workers.operations.handoff import RunOptions, build_run_records
from travis.workers.runners.reviewer import build_reviewer_launch
from travis.workers.tasks.spec import parse_plan

PLAN = '[[task]]\nname = "a"\nprompt = "Fix add."\n'
HIDDEN_PLAN = f'{PLAN}hidden_checks = "true"\n[[task]]\nname = "b"\nprompt = "Other work."\n'


@pytest.fixture
def repo(repo, model):
    return repo


def build_tasks(repo, plan, warn=print, **options):
    run_options = RunOptions(working_directory=repo, **options)
    return build_run_records(parse_plan(plan, "The plan"), run_options, warn)[1]


@pytest.mark.parametrize("source", ["plan", "option", "setting", None])
def test_required_proof_makes_unproven_unaccepted(repo, source):
    save_settings(orchestration={"requireProof": source == "setting"})
    plan = f'{PLAN}checks = "true"\nrequire_proof = {"true" if source == "plan" else "false"}'
    (task,) = build_tasks(repo, plan, require_proof=source == "option")
    assert task.definition.require_proof is (True if source else None)
    assert msgspec.structs.replace(task, verdict="unproven").is_accepted == (source is None)
    assert msgspec.structs.replace(task, verdict="verified").is_accepted


@pytest.mark.parametrize(
    ("plan_line", "expected_code"),
    [
        ("require_proof = true", ErrorCode.INVALID_REQUEST),
        ('hidden_checks = "absent-program"', ErrorCode.INVALID_CHECK),
        ('review = " "', ErrorCode.INVALID_REQUEST),
        ('review = "absent"', ErrorCode.AGENT_MISSING),
    ],
)
def test_unusable_option_is_rejected_before_the_run(repo, plan_line, expected_code):
    save_settings(orchestration={"agents": {"absent": {"command": ["absent-program"]}}})
    with pytest.raises(TravisError) as error_info:
        build_tasks(repo, PLAN + plan_line)
    assert error_info.value.code == expected_code


def test_plan_with_hidden_checks_is_hidden_from_every_worker_and_must_not_be_committed(repo):
    write_files(repo, {"plan.toml": HIDDEN_PLAN})
    tasks = build_tasks(repo, HIDDEN_PLAN, plan_path=repo / "plan.toml")
    assert [task.launch.hidden_paths for task in tasks] == [[str(repo / "plan.toml")]] * 2
    commit_files(repo, {"plan.toml": HIDDEN_PLAN})
    with pytest.raises(TravisError) as error_info:
        build_tasks(repo, HIDDEN_PLAN, plan_path=repo / "plan.toml")
    assert error_info.value.code == ErrorCode.INVALID_CHECK


def test_hidden_checks_without_a_sandbox_cause_a_warning(repo):
    save_settings(orchestration={"sandbox": "off"})
    warnings = []
    build_tasks(repo, HIDDEN_PLAN, warnings.append)
    assert any("hidden checks" in warning for warning in warnings)


def test_race_waits_for_a_verified_attempt_and_prefers_it():
    race = Task(id="race", run_id="r", name="race", definition=TaskDefinition(objective="x"))
    unproven, running, verified, rejected = (
        msgspec.structs.replace(race, verdict=verdict)
        for verdict in ("unproven", None, "verified", "rejected")
    )
    assert get_next_step(TaskSnapshot(race), {}, [unproven, running], 0) == "rest"
    assert get_next_step(TaskSnapshot(race), {}, [verified, running], 0) == "pick_winner"
    assert get_next_step(TaskSnapshot(race), {}, [unproven, rejected], 0) == "pick_winner"
    assert select_best_attempt([unproven, verified]) is verified
    assert select_best_attempt([rejected, unproven]) is unproven


@pytest.mark.parametrize(
    ("worker_agent", "reviewer", "expected_agent", "expected_choice"),
    [
        ("travis", "large", "travis", {"model": "large", "thinking": "low"}),
        ("travis", "travis", "travis", {"model": "small", "thinking": "low"}),
        ("travis", "codex", "codex", {}),
        ("codex", "large", "travis", {"model": "large"}),
    ],
)
def test_reviewer_is_an_agent_or_a_model(worker_agent, reviewer, expected_agent, expected_choice):
    choice = {"model": "small", "thinking": "low"}
    launch = LaunchConfig(repository="/project", agent=worker_agent, choice=choice, strict=True)
    launch = build_reviewer_launch(launch, reviewer, OrchestrationSettings())
    assert (launch.agent, launch.choice, launch.strict) == (expected_agent, expected_choice, True)
