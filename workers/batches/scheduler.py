"""Run a batch to completion. All state is in its output directory, so a rerun resumes it."""

from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from itertools import compress
from pathlib import Path
from typing import NamedTuple

import trio
from msgspec.structs import replace

from travis.callbacks import ignore
from travis.files import LockBusyError, acquire_file_lock, remove_tree, write_atomically
from travis.mailbox.async_store import enter_in_thread
from travis.mailbox.budget import format_limit_message
from travis.mailbox.records import BudgetUsage
from travis.text import format_count
from travis.traaviis.batches import reports
from travis.traaviis.batches.formatting import BatchProgress
from travis.traaviis.batches.planner import build_batch_plan, validate_output_directory
from travis.traaviis.batches.result_store import (
    STORE_DIRECTORY,
    BatchPlan,
    EpisodeKey,
    EpisodeResult,
    ResultStore,
    open_result_store,
)
from travis.traaviis.batches.spec import BatchSpec, validate_batch_spec
from travis.traaviis.batches.statistics import BatchStatistics, compute_batch_statistics
from travis.traaviis.refusal import Refusal
from travis.traaviis.refusal_codes import RefusalCode
from travis.traaviis.storage.canonical_json import Document
from travis.traaviis.storage.temp_directories import create_temporary_directory
from travis.traaviis.tasks import Task
from travis.workers.batches.budget import BatchBudget, EpisodeUsage
from travis.workers.batches.episode_runner import EpisodeOutcome
from travis.workers.batches.executors.base import Executor, LogCallback
from travis.workers.batches.executors.factory import open_executor
from travis.workers.batches.fingerprint import CandidateFingerprint

# The delay before retrying a provider error. It is multiplied by 4 after each retry.
INITIAL_BACKOFF_SECONDS = 15
_MAX_BACKOFF_SECONDS = 600


class BatchResult(NamedTuple):
    plan: BatchPlan
    statistics: BatchStatistics
    report: Document
    stop_reason: str | None  # why some episodes were not run
    error_counts: dict[str, int]  # by error message


async def run_batch(
    batch_spec: BatchSpec,
    log: LogCallback = ignore,
    on_progress: Callable[[BatchProgress], object] = ignore,
) -> BatchResult:
    validate_batch_spec(batch_spec)
    await trio.to_thread.run_sync(validate_output_directory, batch_spec)
    fingerprints = await trio.to_thread.run_sync(_compute_fingerprints, batch_spec)
    with _lock_output_directory(batch_spec) as output_directory:
        async with enter_in_thread(
            open_result_store(output_directory, create=True)
        ) as result_store:
            async with open_executor(
                batch_spec, output_directory, result_store.task_store, log
            ) as executor:
                plan = await trio.to_thread.run_sync(
                    _prepare_plan, batch_spec, fingerprints, result_store, executor, log
                )
                batch_scheduler = _BatchScheduler(
                    batch_spec, plan, fingerprints, result_store, executor, log, on_progress
                )
                await batch_scheduler.run_pending_episodes()
            return await trio.to_thread.run_sync(batch_scheduler.publish_results)


def _compute_fingerprints(batch_spec: BatchSpec) -> dict[str, CandidateFingerprint]:
    return {
        candidate.candidate_key: CandidateFingerprint(candidate, batch_spec.settings)
        for candidate in batch_spec.candidates
    }


@contextmanager
def _lock_output_directory(batch_spec: BatchSpec) -> Iterator[Path]:
    with ExitStack() as stack:
        if batch_spec.output is None:
            output_directory = stack.enter_context(create_temporary_directory("batch"))
        else:
            output_directory = Path(batch_spec.output).absolute()
        is_new = not output_directory.exists()
        (output_directory / STORE_DIRECTORY).mkdir(parents=True, exist_ok=True)
        try:
            # A child that a killed run had just forked may hold the lock until it calls exec.
            stack.enter_context(
                acquire_file_lock(output_directory / STORE_DIRECTORY / "lock", timeout_seconds=2)
            )
        except LockBusyError:
            raise Refusal(
                RefusalCode.OUTPUT_BUSY, f"Another batch is running in {output_directory}."
            ) from None
        for stale_temp_file in (output_directory / "episodes").glob(f".{'?' * 12}.tmp"):
            stale_temp_file.unlink()
        try:
            yield output_directory
        finally:
            if is_new and not (output_directory / "episodes").exists():  # no episode was started
                remove_tree(output_directory)


def _prepare_plan(
    batch_spec: BatchSpec,
    fingerprints: dict[str, CandidateFingerprint],
    result_store: ResultStore,
    executor: Executor,
    log: LogCallback,
) -> BatchPlan:
    def register_task(task: Task) -> None:
        executor.validate_task(task)
        result_store.task_store.add_task(task)

    plan = build_batch_plan(
        batch_spec,
        [fingerprint.planned_candidate for fingerprint in fingerprints.values()],
        register_task,
    )
    with suppress(Refusal):  # there is no earlier plan
        previous_plan = result_store.load_plan()
        reports.remove_reports(result_store.directory, previous_plan)
        for candidate in set(plan.candidates).difference(previous_plan.candidates):
            if outdated_count := result_store.count_outdated_results(candidate):
                count_text = format_count(outdated_count, "old result")
                log(f"{candidate.key} has changed: {count_text} excluded.")
        if removed_task_ids := {task.id for task in previous_plan.tasks}.difference(
            task.id for task in plan.tasks
        ):
            count_text = format_count(len(removed_task_ids), "task")
            log(f"Excluded {count_text} of the last run: changed or removed.")
    result_store.save_plan(plan)
    (result_store.directory / "episodes").mkdir(exist_ok=True)
    return plan


class _BatchScheduler:
    def __init__(
        self,
        batch_spec: BatchSpec,
        plan: BatchPlan,
        fingerprints: dict[str, CandidateFingerprint],
        result_store: ResultStore,
        executor: Executor,
        log: LogCallback,
        on_progress: Callable[[BatchProgress], object],
    ) -> None:
        self._batch_spec = batch_spec
        self._plan = plan
        self._fingerprints = fingerprints
        self._result_store = result_store
        self._executor = executor
        self._log = log
        self._on_progress = on_progress
        self._start_time = trio.current_time()
        self._progress = BatchProgress(plan.episode_count)
        self._batch_budget = BatchBudget(batch_spec.budget)
        self._episode_finished = trio.Event()
        self._warned_candidates: set[str] = set()

    def _is_reusable(self, result: EpisodeResult) -> bool:
        is_archive_missing = (
            result.saved
            and not self._result_store.get_archive_path(str(result.episode_id)).exists()
        )
        return result.is_final and not is_archive_missing

    def _count_result(self, result: EpisodeResult) -> None:
        self._progress.completed_count += 1
        self._progress.solved_count += result.solved
        self._progress.error_count += result.status == "error"

    def _load_previous_results(self) -> bytearray:
        """Count the stored results. Return, for each episode of the plan, whether it must run."""
        # Decide before running any: a rerun can recreate an archive that another result shares.
        pending_flags = bytearray()
        for episode_key in self._plan.iter_episode_keys():
            self._charge_budget(episode_key, result := self._result_store.get(episode_key))
            pending_flags.append(not self._is_reusable(result))
            if not pending_flags[-1]:
                self._count_result(result)
        return pending_flags

    async def run_pending_episodes(self) -> None:
        progress, capacity_limiter = self._progress, self._executor.capacity_limiter
        pending_flags = await trio.to_thread.run_sync(self._load_previous_results)
        progress.resumed_count = progress.completed_count
        if progress.completed_count:
            total_text = format_count(progress.total_count, "episode")
            self._log(f"Resuming: {progress.completed_count:,} of {total_text} done.")
        self._on_progress(progress)
        task = None
        async with trio.open_nursery() as nursery:
            for episode_key in compress(self._plan.iter_episode_keys(), pending_flags):
                if task is None or task.id != episode_key.task_id:
                    task = await trio.to_thread.run_sync(
                        self._result_store.task_store.load_task, episode_key.task_id
                    )
                await capacity_limiter.acquire_on_behalf_of(episode_key)
                while not self._batch_budget.can_start_episode(episode_key.candidate):
                    self._episode_finished = trio.Event()
                    await self._episode_finished.wait()
                if self._batch_budget.reached_limit:
                    break
                nursery.start_soon(
                    self._run_with_retries,
                    episode_key,
                    task,
                    self._batch_budget.start_episode(episode_key.candidate),
                )

    def _charge_budget(self, episode_key: EpisodeKey, result: EpisodeResult) -> None:
        self._batch_budget.charge(episode_key.candidate, result)
        self._progress.total_spend = self._batch_budget.spent

    async def _run_with_retries(
        self, episode_key: EpisodeKey, task: Task, usage: EpisodeUsage
    ) -> None:
        for retry_count in range(self._batch_spec.retries + 1):
            outcome = await self._run_attempt(episode_key, task, usage)
            result = outcome.result
            if (
                result.is_final
                or result.status == "not_run"
                or retry_count == self._batch_spec.retries
            ):
                break
            await self._save_outcome(episode_key, outcome)
            if result.blame == "provider":
                backoff_seconds = min(
                    INITIAL_BACKOFF_SECONDS * 4**retry_count, _MAX_BACKOFF_SECONDS
                )
                self._log(
                    f"The provider of {episode_key.candidate} is unavailable. "
                    f"Retrying in {backoff_seconds} s."
                )
                await trio.sleep(backoff_seconds)
            if self._batch_budget.reached_limit:
                break
        self._batch_budget.running_episodes.remove(usage)
        self._episode_finished.set()
        # Release first, so that the next episode does not wait for this one's disk writes.
        self._executor.capacity_limiter.release_on_behalf_of(episode_key)
        await self._save_outcome(episode_key, outcome)
        if result.blame == "machine" and episode_key.candidate not in self._warned_candidates:
            self._warned_candidates.add(
                episode_key.candidate
            )  # log only the first, without waiting for the summary
            self._log(f"{episode_key.candidate} had an error: {result.reason}")
        if result.status != "not_run":
            self._count_result(result)
        self._progress.elapsed_seconds = trio.current_time() - self._start_time
        self._on_progress(self._progress)

    async def _run_attempt(
        self, episode_key: EpisodeKey, task: Task, usage: EpisodeUsage
    ) -> EpisodeOutcome:
        previous_result = await trio.to_thread.run_sync(self._result_store.get, episode_key)
        try:
            outcome = await self._executor.run_episode(episode_key.candidate, task, usage)
        except BaseException:
            if usage.spend != BudgetUsage():  # the next run charges this usage to its budget
                partial_result = EpisodeResult(spend=previous_result.spend + usage.spend)
                with trio.CancelScope(shield=True):
                    await trio.to_thread.run_sync(
                        self._result_store.record, episode_key, partial_result, None
                    )
            raise
        self._fingerprints[episode_key.candidate].require_unchanged()
        result, usage.spend = outcome.result, BudgetUsage()
        self._charge_budget(episode_key, result)
        self._progress.current_run_spend += result.budgeted_spend
        result = replace(
            result, spend=previous_result.spend + result.spend, tries=previous_result.tries + 1
        )
        return replace(outcome, result=result)

    async def _save_outcome(self, episode_key: EpisodeKey, outcome: EpisodeOutcome) -> None:
        # Shielded, so that Ctrl-C does not discard a finished episode.
        with trio.CancelScope(shield=True):
            await trio.to_thread.run_sync(self._write_outcome, episode_key, outcome)

    def _write_outcome(self, episode_key: EpisodeKey, outcome: EpisodeOutcome) -> None:
        self._save_archive(outcome)
        self._result_store.record(episode_key, outcome.result, outcome.receipt)

    def _save_archive(self, outcome: EpisodeOutcome) -> None:
        path = self._result_store.get_archive_path(str(outcome.result.episode_id))
        try:
            if outcome.archive and not path.exists():
                write_atomically(path, outcome.archive, 0o644)
        except OSError as error:
            message = f"Cannot save an episode in {path.parent}: {error.strerror}."
            raise Refusal(
                RefusalCode.EPISODE_NOT_PERSISTED, f"{message} Run again to resume."
            ) from None

    def publish_results(self) -> BatchResult:
        result_store, plan = self._result_store, self._plan
        statistics, error_counts = compute_batch_statistics(result_store, plan), dict[str, int]()
        for result in map(result_store.get, plan.iter_episode_keys()):
            if result.status == "error":
                error_counts[result.reason] = error_counts.get(result.reason, 0) + 1
        stop_reason = None
        if any(candidate.not_run for candidate in statistics.standings):
            limit = self._batch_budget.reached_limit
            stop_reason = format_limit_message(limit) if limit else "The batch stopped early."
        return BatchResult(
            plan,
            statistics,
            reports.write_reports(result_store, plan, statistics),
            stop_reason,
            error_counts,
        )
