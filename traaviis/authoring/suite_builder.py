"""Build a resumable suite: a directory of validated and packed tasks."""

from collections import Counter
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

import trio

from travis.errors import TravisError, unwrap_exception_group
from travis.files import LockBusyError, acquire_file_lock, remove_tree, write_atomically
from travis.text import format_count
from travis.traaviis.authoring.fix_validation import TESTS_ALREADY_PASS
from travis.traaviis.from_repo import TaskRequest, init_from_repo
from travis.traaviis.pack import pack
from travis.traaviis.refusal import Refusal
from travis.traaviis.refusal_codes import RefusalCode
from travis.traaviis.sessions import EpisodeOptions
from travis.traaviis.storage.canonical_json import (
    Document,
    encode_pretty_json,
    get_field,
    read_document,
)
from travis.traaviis.storage.content_ids import digest_json
from travis.traaviis.storage.temp_directories import require_empty_directory

SUITE_INDEX_FILE = "suite.json"
_MALFORMED = RefusalCode.SUITE_MALFORMED
# This many failures without one passing test run indicate a wrong test command.
_MAX_FAILURES_WITHOUT_SUCCESS = 10
_FIRST_REPORT_SECONDS = 15
_MAX_REPORT_INTERVAL_SECONDS = 60


class TaskSource(NamedTuple):
    name: str
    fingerprint: str  # changes whenever the task's inputs change
    request: TaskRequest | Refusal


async def build_suite(
    sources: Iterator[TaskSource],
    settings: TaskRequest,
    destination: Path,
    options: EpisodeOptions,
    limit: int | None,
    jobs: int,
) -> Document:
    """Build tasks from the first `limit` valid `sources`. Raise `Refusal` if none is valid."""
    if not (destination / SUITE_INDEX_FILE).exists():
        require_empty_directory(destination)
    destination.mkdir(parents=True, exist_ok=True)
    try:
        with acquire_file_lock(destination / ".lock"):
            builder = _SuiteBuilder(destination, settings, options)
            await builder.build_tasks(sources, limit, jobs)
    except LockBusyError:
        raise Refusal(RefusalCode.DEST_BUSY, f"Another trvs is writing {destination}.") from None
    skipped_entries = [entry for entry in builder.processed_entries if "code" in entry]
    if not (task_entries := [entry for entry in builder.processed_entries if "code" not in entry]):
        raise _make_no_tasks_error(skipped_entries)
    return {
        "directory": str(destination.absolute()),
        "tasks": task_entries,
        "skipped": skipped_entries,
    }


def _make_no_tasks_error(skipped_entries: list[Document]) -> Refusal:
    if not skipped_entries:
        return Refusal(
            RefusalCode.NO_TASKS, "No scanned commit changes both code and tests. See --scan."
        )
    message = f"No valid task was found in {len(skipped_entries):,} sources."
    failed_entries = [entry for entry in skipped_entries if entry["code"] != TESTS_ALREADY_PASS]
    first_failure = (
        {"first": failed_entries[0]["message"], "output": failed_entries[0]["output"]}
        if failed_entries
        else {}
    )
    reasons = [
        f"{n} {code}" for code, n in Counter(entry["code"] for entry in skipped_entries).items()
    ]
    return Refusal(RefusalCode.NO_TASKS, message, reasons=reasons, **first_failure)


class _SuiteBuilder:
    def __init__(self, directory: Path, settings: TaskRequest, options: EpisodeOptions) -> None:
        self._directory = directory
        self._options = options._replace(
            hidden_paths=(*options.hidden_paths, str(directory.absolute()))
        )
        self._settings = settings.get_shared_settings()
        self.processed_entries: list[Document] = []
        saved_index = (
            read_document(directory, SUITE_INDEX_FILE, _MALFORMED)
            if (directory / SUITE_INDEX_FILE).exists()
            else {}
        )
        entries = get_field(saved_index, "entries", dict, _MALFORMED)
        self._entries = {name: get_field(entries, name, dict, _MALFORMED) for name in entries}
        if saved_index and digest_json(saved_index.get("settings")) != digest_json(self._settings):
            if any("code" not in entry for entry in self._entries.values()):
                message = f"The tasks in {directory} use other options. Use a new directory."
                raise Refusal(
                    RefusalCode.DEST_NOT_EMPTY, message, settings=saved_index.get("settings")
                )
            self._entries = {}
        self._initial_entry_count = len(self._entries)
        self._save_index()

    def _save_index(self) -> None:
        index = {"settings": self._settings, "entries": self._entries}
        write_atomically(self._directory / SUITE_INDEX_FILE, encode_pretty_json(index), 0o644)

    async def build_tasks(
        self, sources: Iterator[TaskSource], limit: int | None, jobs: int
    ) -> None:
        # Start a source only while `limit` may need it, so the result is independent of `jobs`.
        running_names, started_names, finished_event = set[str](), list[str](), trio.Event()

        async def process_source(source: TaskSource) -> None:
            if entry := await self._process_source(source):
                self.processed_entries.append({"name": source.name, **entry})
            running_names.remove(source.name)
            finished_event.set()

        async with trio.open_nursery() as nursery:
            while True:
                finished_event = trio.Event()
                task_count = sum("code" not in entry for entry in self.processed_entries)
                if len(running_names) >= jobs or (
                    limit and task_count + len(running_names) >= limit
                ):
                    if not running_names:
                        break
                    await finished_event.wait()
                elif self._should_abort():
                    break
                elif source := await trio.to_thread.run_sync(next, sources, None):
                    started_names.append(source.name)
                    running_names.add(source.name)
                    nursery.start_soon(process_source, source)
                else:
                    break
        index_by_name = {name: index for index, name in enumerate(started_names)}
        self.processed_entries.sort(key=lambda entry: index_by_name[entry["name"]])

    def _should_abort(self) -> bool:
        has_passing_run = any(
            entry.get("code") in (None, TESTS_ALREADY_PASS) for entry in self._entries.values()
        )
        return (
            len(self._entries) - self._initial_entry_count >= _MAX_FAILURES_WITHOUT_SUCCESS
            and not has_passing_run
        )

    async def _process_source(self, source: TaskSource) -> Document | None:
        """Return the index entry for `source`, or None if the user deleted its package."""
        saved_entry = self._entries.get(source.name, {})
        if saved_entry and "code" not in saved_entry:
            if saved_entry.get("origin") != source.fingerprint:
                message = f"{source.name} has changed since it was built. Use a new directory."
                raise Refusal(RefusalCode.DEST_NOT_EMPTY, message)
            return saved_entry if (self._directory / "packages" / source.name).exists() else None
        # Any other failure may be specific to this machine, and is retried.
        if (saved_entry.get("code"), saved_entry.get("origin")) == (
            TESTS_ALREADY_PASS,
            source.fingerprint,
        ):
            return saved_entry
        log_messages: list[str] = []
        try:
            async with trio.open_nursery() as nursery:
                nursery.start_soon(self._report_slow_step, source, log_messages)
                entry = await self._build_task(
                    source, self._options._replace(report_progress=log_messages.append)
                )
                nursery.cancel_scope.cancel()
            status_text = (
                f"a task, with {format_count(len(entry['failing_tests']) or 1, 'failing test')}"
            )
        except (TravisError, BaseExceptionGroup) as exception:
            error = unwrap_exception_group(exception)
            if not isinstance(error, TravisError) or error.code.startswith("SANDBOX"):
                raise
            output = (
                ""
                if error.code == TESTS_ALREADY_PASS
                else getattr(error, "detail", {}).get("output")
            )
            entry = {"code": error.code, "message": error.message, "output": output or ""}
            status_text = f"skipped. {error}"
        entry = self._entries[source.name] = {
            "origin": source.fingerprint,
            **entry,
            "log": log_messages,
        }
        self._save_index()
        self._options.report_progress(f"{source.name}: {status_text}")
        return entry

    async def _report_slow_step(self, source: TaskSource, log_messages: list[str]) -> None:
        """Report the last of `log_messages` at growing intervals, until cancelled."""
        elapsed_seconds = 0.0
        while True:
            interval_seconds = min(
                elapsed_seconds or _FIRST_REPORT_SECONDS, _MAX_REPORT_INTERVAL_SECONDS
            )
            await trio.sleep(interval_seconds)
            elapsed_seconds += interval_seconds
            step = log_messages[-1] if log_messages else "Exporting its files."
            self._options.report_progress(
                f"{source.name}: still waiting after {elapsed_seconds:g} s. {step} "
                f"(A test run times out after {self._settings['test_seconds']:g} s.)"
            )

    async def _build_task(self, source: TaskSource, options: EpisodeOptions) -> Document:
        if isinstance(source.request, Refusal):
            raise source.request
        environment, package = (
            self._directory / k / source.name for k in ("environments", "packages")
        )
        for stale_directory in (environment, package):
            remove_tree(stale_directory)
        report = await init_from_repo(source.request, environment, options)
        pack_report = await trio.to_thread.run_sync(pack, environment, package)
        report_keys = ("base_revision", "hidden_files", "named_tests", "failing_tests")
        return {
            "task_id": pack_report["tasks"][0]["task_id"],
            **{key: report[key] for key in report_keys},
        }
