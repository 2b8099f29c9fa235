"""Build a `BatchPlan` from a `BatchSpec`, and reject invalid input before any episode runs."""

import os
from collections import Counter
from collections.abc import Callable, Sequence
from contextlib import suppress
from pathlib import Path

from msgspec.structs import replace

from travis.text import replace_surrogates, truncate_to_line
from travis.traaviis.batches.classification import compute_max_reward
from travis.traaviis.batches.result_store import (
    STORE_DIRECTORY,
    BatchPlan,
    PlannedCandidate,
    PlannedTask,
    open_result_store,
)
from travis.traaviis.batches.spec import BatchSpec
from travis.traaviis.bundles import open_package_directory
from travis.traaviis.kernel import get_profile
from travis.traaviis.refusal import Refusal
from travis.traaviis.refusal_codes import RefusalCode
from travis.traaviis.scoring.episode_comparison import build_runtime_context
from travis.traaviis.tasks import Task, get_split_tasks, open_package

MAX_EPISODES = 1_000_000


def validate_output_directory(batch_spec: BatchSpec, required: bool = False) -> None:
    if batch_spec.output is None:
        if required or batch_spec.kind == "batch":
            raise Refusal(RefusalCode.OUTPUT_REQUIRED, "Pass --output DIR to store the results.")
        return
    output_directory = Path(batch_spec.output)
    if any(
        output_directory.resolve().is_relative_to(Path(package).resolve())
        for package in batch_spec.packages
    ):
        raise Refusal(
            RefusalCode.OUTPUT_EXISTS,
            f"--output {output_directory} is inside a package, and would invalidate its manifest.",
        )
    if not os.path.lexists(output_directory):
        return
    if not output_directory.is_dir() or (
        batch_spec.kind == "batch" and not _can_store_batch(output_directory)
    ):
        message = (
            f"--output {output_directory} exists and contains no batch to resume. "
            "Pass a new or empty directory."
        )
        raise Refusal(RefusalCode.OUTPUT_EXISTS, message)


def _can_store_batch(output_directory: Path) -> bool:
    """Return whether `output_directory` has only a batch's files. Reports replace directories."""
    with suppress(Refusal), open_result_store(output_directory) as results:
        if results.load_plan().kind == "batch":
            return True
    batch_file_names = (
        {STORE_DIRECTORY, "episodes", "evaluation.json", "report.html"}
        if (output_directory / STORE_DIRECTORY).exists()
        else ()
    )
    return all(name in batch_file_names for name in os.listdir(output_directory))


def build_batch_plan(
    batch_spec: BatchSpec, candidates: Sequence[PlannedCandidate], on_task: Callable[[Task], object]
) -> BatchPlan:
    """Return the plan of `batch_spec`. Call `on_task` for each task while its package is open."""
    environments, tasks, profiles = {}, {}, {}
    for package_path in map(Path, batch_spec.packages):
        with open_package_directory(package_path) as extracted_directory:
            loaded_package = open_package(extracted_directory)
            selected_tasks, document = (
                get_split_tasks(loaded_package, batch_spec.split),
                loaded_package.document,
            )
            # Packages mined from one project share a `name`, so use the directory name.
            package_name = truncate_to_line(replace_surrogates(package_path.resolve().name), 80)
            task_files = loaded_package.task_paths
            for task in selected_tasks:
                on_task(task)
                profiles[task.is_strict] = get_profile(task)
                task_name = Path(task_files[task.id]).stem
                label = (
                    task_name if len(batch_spec.packages) == 1 else f"{package_name}/{task_name}"
                )
                tasks[task.id] = PlannedTask(
                    task.id,
                    package_name if len(task_files) == 1 else label,
                    truncate_to_line(task.objective, 400),
                    compute_max_reward(task),
                )
            environments[document["env_id"]] = {
                "name": truncate_to_line(str(document.get("name") or package_name), 80),
                "env_id": document["env_id"],
                "substrate_profile": document["substrate_profile"],
                "subject": {"snapshot_id": document["subject"]["snapshot_id"]},
            }
    name_counts = Counter(task.name for task in tasks.values())
    plan = BatchPlan(
        kind=batch_spec.kind,
        split=batch_spec.split,
        repeat=batch_spec.repeat,
        saved=batch_spec.output is not None,
        environments=list(environments.values()),
        runtime_context=build_runtime_context(profiles.values()),
        tasks=[
            task
            if name_counts[task.name] == 1
            else replace(task, name=f"{task.name} {task.id[5:13]}")
            for task in tasks.values()
        ],
        candidates=sorted(candidates, key=lambda candidate: candidate.key),
    )
    if plan.episode_count > MAX_EPISODES:
        message = f"The batch has {plan.episode_count:,} episodes; the limit is {MAX_EPISODES:,}."
        raise Refusal(RefusalCode.BATCH_TOO_LARGE, message)
    return plan
