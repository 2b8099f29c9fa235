"""Run a task's checks on its base while its worker starts, and publish what already fails."""

import re
from collections.abc import Sequence

from travis.callbacks import ignore
from travis.mailbox.async_store import AsyncStore
from travis.mailbox.records import BaseFailure, CheckResult, Dispatch, GateFindings, Task, Worker
from travis.mailbox.states import OPEN_DISPATCH_STATES
from travis.mailbox.store import Store
from travis.workers.gate.baseline import run_baseline
from travis.workers.gate.config import build_gate_config
from travis.workers.paths import shorten_id
from travis.workers.tasks import activity_log, baseline_failures, verdicts

# The messages of bash, dash and env. A missing script has a different message.
_MISSING_PROGRAM_PATTERN = re.compile(
    r"(?m)(?:^|: )([^\s:/]+): (?:command )?not found$|env: \W?([\w.+-]+)\W?: No such file"
)
# The message of `python -m`. The task may create any other module.
_MISSING_TOOL_MODULE_PATTERN = re.compile(
    r"\A\S*python[\d.]*: No module named (pytest|tox|nox|mypy|ruff|coverage)$"
)


async def check_base(store: Store, task: Task, worker: Worker) -> None:
    assert task.base
    async_store = AsyncStore(store)
    # A new conductor kills what has the run's tag, and a cluster's machine may be on its host.
    owner_tag = task.id if worker.slot else task.run_id
    gate_config = await async_store.run(
        build_gate_config, [task], worker.launch, f"{task.id}-baseline", owner_tag, ignore
    )
    summary = await run_baseline(gate_config, task.start or task.base)
    await async_store.run(_publish_failures, task, worker, summary.failures)
    task_texts = [task.definition.objective, *task.definition.acceptance_criteria]
    for result in summary.failed_results:
        if program := find_missing_program(result, task_texts):
            await async_store.run(_stop_task, task, result.command, program, summary.failures)
            return


def find_missing_program(result: CheckResult, task_texts: Sequence[str]) -> str | None:
    """Return the program that `result` reports as not installed, unless the task may create it.

    The task may create a file of the project, and any program that one of `task_texts` names.
    """
    pattern = _MISSING_PROGRAM_PATTERN if result.exit_code == 127 else _MISSING_TOOL_MODULE_PATTERN
    for match in pattern.finditer(result.output):
        program = next(filter(None, match.groups()))
        name_pattern = rf"(?i)(?<![\w-]){re.escape(program)}(?![\w-])"
        if not any(re.search(name_pattern, text) for text in task_texts):
            return program
    return None


def _publish_failures(
    store: Store, task: Task, worker: Worker, failures: Sequence[BaseFailure]
) -> None:
    if failures == baseline_failures.load_failures(store, worker.id, task.id):
        return  # there are none, or an earlier conductor published them
    baseline_failures.save_failures(store, worker.id, task.id, failures)
    for failure in failures:
        text = f"Already fails on the base: {baseline_failures.format_base_failure(failure)}."
        activity_log.append_entry(store, task.id, "status", text)
    store.update(task)  # the new timestamp makes the dashboard reload the task
    store.notify_subscribers(worker.id)


def _stop_task(
    store: Store, task: Task, command: str, program: str, failures: list[BaseFailure]
) -> None:
    reason = (
        f"The check `{command}` cannot start in a clean checkout: {program} is not "
        "installed, or not on PATH. Install it, or set `orchestration.setup`. Then, or if the task "
        f"is meant to provide it, run `travis234 resume {shorten_id(task.parent_id or task.id)}`."
    )
    with store.write_transaction():
        dispatch = store.find_last(Dispatch, task_id=task.id)
        # A later round was sent by the gate, or by a user who overrides this decision.
        if dispatch and dispatch.round == 1 and dispatch.status in OPEN_DISPATCH_STATES:
            findings = GateFindings(
                status="failed", reason=reason, base=task.base, base_failures=failures
            )
            verdicts.finalize_task(store, task.id, findings)
