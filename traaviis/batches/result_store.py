"""The SQLite database of a batch's plan and results, and the layout of its output directory.

It uses `sqlite3` directly, because importing sqlite-utils would add about 100 ms to every batch.
"""

import sqlite3
import threading
from collections.abc import Iterator
from contextlib import closing, contextmanager
from pathlib import Path
from typing import Any, Literal, NamedTuple

import msgspec

from travis.mailbox.records import BudgetUsage
from travis.traaviis.batches.task_store import TaskStore
from travis.traaviis.refusal import Refusal
from travis.traaviis.refusal_codes import RefusalCode
from travis.traaviis.storage.canonical_json import Document

STORE_DIRECTORY = "trvs-store"
DATABASE_PATH = f"{STORE_DIRECTORY}/results.db"
ARCHIVE_SUFFIX = ".tar.zst"
_BUSY_TIMEOUT_SECONDS = 60
_SETUP_SCRIPT = """
    PRAGMA journal_mode = WAL; PRAGMA synchronous = NORMAL; PRAGMA cache_size = 64;
    CREATE TABLE IF NOT EXISTS plan (id INTEGER PRIMARY KEY, body BLOB NOT NULL);
    CREATE TABLE IF NOT EXISTS results (
        candidate TEXT, recipe TEXT, task_id TEXT, repeat INTEGER, body BLOB NOT NULL, receipt BLOB,
        PRIMARY KEY (candidate, recipe, task_id, repeat)
    );
"""
_EPISODE_KEY_CONDITION = "candidate = ? AND recipe = ? AND task_id = ? AND repeat = ?"

EpisodeStatus = Literal["ok", "invalid", "error", "not_run"]
ErrorSource = Literal["candidate", "provider", "machine"]


class PlannedTask(msgspec.Struct, frozen=True):
    id: str
    name: str
    objective: str  # truncated
    best: float  # the reward if every signal passes


class PlannedCandidate(msgspec.Struct, frozen=True):
    key: str
    recipe: str  # the fingerprint: a digest of every input that could change its results
    about: str  # a one-line description


class EpisodeKey(NamedTuple):
    """The primary key of one episode's result."""

    candidate: str
    recipe: str
    task_id: str
    repeat: int


class BatchPlan(msgspec.Struct, frozen=True, kw_only=True):
    kind: Literal["eval", "batch"]
    split: str
    repeat: int
    saved: bool
    environments: list[Document]
    runtime_context: Document
    tasks: list[PlannedTask]
    candidates: list[PlannedCandidate]

    @property
    def episode_count(self) -> int:
        return self.repeat * len(self.tasks) * len(self.candidates)

    def iter_episode_keys(self) -> Iterator[EpisodeKey]:
        """Yield keys by repeat, then task, then candidate, so an interrupted batch stays paired."""
        for repeat in range(1, self.repeat + 1):
            for task in self.tasks:
                yield from (EpisodeKey(c.key, c.recipe, task.id, repeat) for c in self.candidates)


class EpisodeResult(msgspec.Struct, frozen=True, kw_only=True):
    status: EpisodeStatus = "not_run"
    validity: str | None = None
    reward: float | None = None
    solved: bool = False
    episode_id: str | None = None
    saved: bool = False
    reason: str = ""  # why it is not solved
    blame: ErrorSource | None = None  # set only if `status` is "error"
    winner: str | None = None  # the winning agent of a race
    spend: BudgetUsage = BudgetUsage()  # summed over all tries
    unmetered: bool = False  # the agent exited with 0 and reported no cost
    tries: int = 0

    @property
    def budgeted_spend(self) -> BudgetUsage:
        """The usage charged to a budget. An agent that crashed has a cost of 0, not unknown."""
        return msgspec.structs.replace(self.spend, cost_known=not self.unmetered)

    @property
    def is_final(self) -> bool:
        """Whether no retry is due. An error that the candidate caused is never retried."""
        return self.status != "not_run" and self.blame in (None, "candidate")


_decode_result = msgspec.json.Decoder(EpisodeResult).decode


class ResultStore:
    """The plan and results of one batch. Every query blocks, and may be run from any thread."""

    def __init__(self, output_directory: Path, connection: sqlite3.Connection) -> None:
        self.directory = output_directory
        self.task_store = open_task_store(output_directory)
        self._connection = connection
        self._lock = threading.Lock()  # the threads share one connection

    def get_archive_path(self, episode_id: str) -> Path:
        return get_episode_archive_path(self.directory, episode_id)

    def load_plan(self) -> BatchPlan:
        if not (body := self._query_value("SELECT body FROM plan")):
            raise _make_results_missing_error(self.directory)
        return msgspec.json.decode(body, type=BatchPlan)

    def save_plan(self, plan: BatchPlan) -> None:
        self._query_value("REPLACE INTO plan (id, body) VALUES (1, ?)", msgspec.json.encode(plan))

    def get(self, episode_key: EpisodeKey) -> EpisodeResult:
        """Return the result of `episode_key`, or a `not_run` result if none is stored."""
        body = self._select_column("body", episode_key)
        return _decode_result(body) if body else EpisodeResult()

    def get_repeat_results(
        self, plan: BatchPlan, candidate: PlannedCandidate, task_id: str
    ) -> list[EpisodeResult]:
        episode_keys = (
            EpisodeKey(candidate.key, candidate.recipe, task_id, n + 1) for n in range(plan.repeat)
        )
        return list(map(self.get, episode_keys))

    def get_receipt(self, episode_key: EpisodeKey) -> Document | None:
        receipt = self._select_column("receipt", episode_key)
        return msgspec.json.decode(receipt, type=Document | None) if receipt else None

    def _select_column(
        self, column: Literal["body", "receipt"], episode_key: EpisodeKey
    ) -> bytes | None:
        query = f"SELECT {column} FROM results WHERE {_EPISODE_KEY_CONDITION}"
        content: bytes | None = self._query_value(query, *episode_key)
        return content

    def _query_value(self, query: str, *values: object) -> Any:
        """Run `query`, and return the first column of its first row, or None."""
        with self._lock:
            row = self._connection.execute(query, values).fetchone()
        return row[0] if row else None

    def record(
        self, episode_key: EpisodeKey, result: EpisodeResult, receipt: Document | None
    ) -> None:
        """Store `result` and `receipt`, replacing any earlier row of `episode_key`."""
        self._query_value(
            "REPLACE INTO results (candidate, recipe, task_id, repeat, body, receipt) "
            "VALUES (?, ?, ?, ?, ?, ?)",
            *episode_key,
            msgspec.json.encode(result),
            msgspec.json.encode(receipt),
        )

    def count_outdated_results(self, candidate: PlannedCandidate) -> int:
        """Return the number of results that have `candidate`'s key and another fingerprint."""
        query = "SELECT count(*) FROM results WHERE candidate = ? AND recipe != ?"
        return int(self._query_value(query, candidate.key, candidate.recipe))

    @contextmanager
    def open_read_transaction(self) -> Iterator[None]:
        """Read a consistent snapshot, even while another process is running the batch."""
        self._query_value("BEGIN")
        try:
            yield
        finally:
            self._connection.rollback()


def open_task_store(output_directory: Path) -> TaskStore:
    return TaskStore(output_directory / STORE_DIRECTORY / "shelf")


def get_episode_archive_path(output_directory: Path, episode_id: str) -> Path:
    return output_directory / "episodes" / f"{episode_id}{ARCHIVE_SUFFIX}"


@contextmanager
def open_result_store(output_directory: Path, create: bool = False) -> Iterator[ResultStore]:
    if not (create or (output_directory / DATABASE_PATH).exists()):
        raise _make_results_missing_error(output_directory)
    try:
        connection = sqlite3.connect(
            output_directory / DATABASE_PATH,
            timeout=_BUSY_TIMEOUT_SECONDS,
            isolation_level=None,
            check_same_thread=False,
        )
        with closing(connection):
            if create:
                connection.executescript(_SETUP_SCRIPT)
            yield ResultStore(output_directory, connection)
    except (sqlite3.Error, msgspec.DecodeError) as error:
        raise Refusal(
            RefusalCode.RESULTS_UNUSABLE, f"Cannot use {output_directory / DATABASE_PATH}: {error}."
        ) from None


def _make_results_missing_error(output_directory: Path) -> Refusal:
    message = f"{output_directory} has no results. Pass the --output of trvs eval or trvs batch."
    return Refusal(RefusalCode.RESULTS_MISSING, message)
