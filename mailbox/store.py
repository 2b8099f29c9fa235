"""The SQLite connection, and all the SQL that reads and writes records.

Queries use `sqlite3` directly. Importing sqlite-utils takes about 100 ms, which every short command
and every worker's start-up would pay, so only `schema` uses it.
"""

import sqlite3
import threading
from collections.abc import Iterable, Iterator, Sequence
from contextlib import ExitStack, closing, contextmanager, suppress
from pathlib import Path
from typing import Any
lazy import json
lazy import shlex

import msgspec

from travis.error_codes import ErrorCode
from travis.errors import TravisError
from travis.files import LockBusyError, acquire_file_lock
from travis.mailbox import schema
from travis.mailbox.change_notifier import ALL_TOPICS, ChangeSubscription, notify_subscribers
from travis.mailbox.records import Dispatch, Record, Run, Task, Worker, get_timestamp
from travis.mailbox.states import LIVE_WORKER_STATES, OPEN_DISPATCH_STATES
from travis.paths import ensure_private_directory, ensure_socket_directory
lazy from travis.mailbox.branch_index import list_existing_branches
lazy from travis.text import format_name_list

BUSY_TIMEOUT_SECONDS = 30
NOT_NULL = object()  # a filter value that matches any value except None
# The size of a file that is deleted when the disk is full, so that the failure can be recorded.
_RESERVE_BYTES = 2**20
_MAX_LISTED_BRANCHES = 20
# In a race, the attempts have the commits, and their parent is the task that lands.
_CLOSED_RUNS_QUERY = """
    SELECT id FROM runs
    WHERE updated_at < ?1 AND NOT conducting AND (?2 IS NULL OR repository = ?2)
    AND NOT EXISTS (SELECT 1 FROM tasks WHERE run_id = runs.id AND updated_at >= ?1)
    AND NOT EXISTS (
        SELECT 1 FROM tasks
        JOIN tasks AS owner ON owner.id = ifnull(tasks.parent_id, tasks.id)
        JOIN messages ON messages.task_id = tasks.id
        WHERE tasks.run_id = runs.id AND owner.landed_at IS NULL AND owner.discarded_at IS NULL
        AND messages."commit" != ifnull(tasks.start, tasks.base)
    )
    AND NOT EXISTS (
        SELECT 1 FROM workers WHERE run_id = runs.id
        AND (pid IS NOT NULL OR +status IN (SELECT value FROM json_each(?3)))
    )
    AND NOT EXISTS (
        SELECT 1 FROM dispatches WHERE run_id = runs.id
        AND status IN (SELECT value FROM json_each(?4))
    )
"""

sqlite3.register_converter("JSON", msgspec.json.decode)


class Store:
    """Thread-safe: one thread uses the connection at a time. The first query opens the database.

    Every query can block, so async code uses `AsyncStore`.
    """

    def __init__(self, directory: Path, database_name: str = "travis.sqlite3") -> None:
        self.directory = ensure_private_directory(directory)
        self._socket_directory = ensure_socket_directory(directory)
        self._path = directory / database_name
        self._lock = threading.RLock()
        self._changed_topics: set[str] = set()
        self._connection: sqlite3.Connection | None = None
        self._is_schema_newer = False

    @property
    def database_path(self) -> Path:
        return self._path

    @property
    def socket_directory(self) -> Path:
        """The directory for sockets. It can be under /tmp, so it is created again if removed."""
        return ensure_socket_directory(self.directory)

    def close(self) -> None:
        if self._connection:
            self._connection.close()

    def subscribe(self, topic: str = ALL_TOPICS) -> ChangeSubscription:
        """Subscribe to changes in the records of the run or worker whose id is `topic`."""
        return ChangeSubscription(lambda: self.socket_directory, topic)

    def notify_subscribers(self, *topics: str) -> None:
        """Wake the subscribers of `topics`, and those of all topics."""
        notify_subscribers(self._socket_directory, topics)

    @contextmanager
    def write_transaction(self) -> Iterator[None]:
        """Hold the write lock of every process, so run no subprocess in the block.

        A nested transaction is part of the enclosing one.
        """
        with self._open_transaction("BEGIN IMMEDIATE"):
            if self._is_schema_newer:
                raise TravisError(
                    ErrorCode.INCOMPATIBLE_STATE,
                    f"A newer Travis wrote {self._path}, so this version can only read it. "
                    "Upgrade Travis.",
                )
            yield

    @contextmanager
    def read_transaction(self) -> Iterator[None]:
        """Make the queries in the block read one snapshot."""
        with self._open_transaction("BEGIN"):
            yield

    def get[T: Record](self, record_type: type[T], id: str) -> T:
        if record := self.find_last(record_type, id=id):
            return record
        raise TravisError(ErrorCode.NOT_FOUND, f"There is no {record_type.__name__.lower()} {id}.")

    def find[T: Record](
        self,
        record_type: type[T],
        /,
        *,
        limit: int = -1,
        newest_first: bool = False,
        after_id: str | None = None,
        id_prefix: str | None = None,
        **filters: object,
    ) -> list[T]:
        """Return records in insertion order. A tuple in `filters` matches any of its values."""
        conditions, values = _build_conditions(filters)
        if after_id:
            conditions.append(
                f"rowid > (SELECT ifnull(max(rowid), 0) FROM {record_type.table} WHERE id = ?)"
            )
            values.append(after_id)
        if id_prefix:
            conditions.append("id BETWEEN ? AND ?")
            values += [id_prefix, id_prefix + "~"]
        names = record_type.__struct_fields__
        where_clause = " AND ".join(conditions) or "1"
        direction = "DESC" if newest_first else "ASC"
        rows = self._execute(
            f"SELECT {_format_columns(names)} FROM {record_type.table} WHERE {where_clause} "
            f"ORDER BY rowid {direction} LIMIT ?",
            [*values, limit],
        )
        row_dicts = [dict(zip(names, row, strict=True)) for row in rows]
        return msgspec.convert(row_dicts, list[record_type], strict=False)  # type: ignore[valid-type]

    def find_by_json[T: Record](
        self, record_type: type[T], column: str, /, **choices: Sequence[str]
    ) -> list[T]:
        """Return the records whose JSON `column` has one of the given values in each named key."""
        conditions = [
            f"json_extract(\"{column}\", '$.{key}') IN (SELECT value FROM json_each(?))"
            for key in choices
        ]
        query = (
            f"SELECT id FROM {record_type.table} WHERE {' AND '.join(conditions)} ORDER BY rowid"
        )
        values: list[object] = [json.dumps(list(value)) for value in choices.values()]
        with self.read_transaction():
            return [self.get(record_type, id) for (id,) in self._execute(query, values)]

    def find_last[T: Record](self, record_type: type[T], /, **filters: Any) -> T | None:
        return next(iter(self.find(record_type, limit=1, newest_first=True, **filters)), None)

    def add[T: Record](self, record: T) -> T:
        values = _encode_row(msgspec.structs.asdict(record))
        placeholders = _format_placeholders(len(values))
        columns = _format_columns(record.__struct_fields__)
        self._execute_write(
            record, f"INSERT INTO {record.table} ({columns}) VALUES ({placeholders})", values
        )
        return record

    def update[T: Record](self, record: T, /, **fields: object) -> T:
        fields = {"updated_at": get_timestamp(), **fields}
        assignments = ", ".join(f'"{name}" = ?' for name in fields)
        query = f"UPDATE {record.table} SET {assignments} WHERE id = ?"
        self._execute_write(record, query, [*_encode_row(fields), record.id])
        return msgspec.structs.replace(record, **fields)

    def find_changed_since(
        self, run_ids: Sequence[str], since: str
    ) -> list[tuple[str, str, str, str]]:
        """Return (run id, task id, id, updated_at) of the records of `run_ids` updated `since`."""
        query = " UNION ALL ".join(
            f"SELECT {run_column}, {task_column}, id, updated_at FROM {table} "
            f"WHERE {run_column} IN (SELECT value FROM json_each(?1)) AND updated_at >= ?2"
            for table, run_column, task_column in (
                (Run.table, "id", "id"),
                (Task.table, "run_id", "id"),
                (Worker.table, "run_id", "task_id"),
                (Dispatch.table, "run_id", "task_id"),
            )
        )
        return self._execute(query, [msgspec.json.encode(run_ids).decode(), since])

    def find_changed_tasks(self, run_id: str, after_revision: int) -> tuple[list[Task], int]:
        """Return the tasks of `run_id` written after `after_revision`, and the latest revision.

        Revision 0 precedes every write.
        """
        with self.read_transaction():
            rows = self._execute(
                "SELECT id, revision FROM tasks WHERE run_id = ? AND revision > ? ORDER BY +rowid",
                [run_id, after_revision],
            )
            tasks = [self.get(Task, task_id) for task_id, _ in rows]
        return tasks, max((revision for _, revision in rows), default=after_revision)

    def find_closed_run_ids(self, cutoff: str, repository: str | None = None) -> list[str]:
        """Return the runs unchanged since `cutoff` with no running and no unlanded work."""
        states = [json.dumps(LIVE_WORKER_STATES), json.dumps(OPEN_DISPATCH_STATES)]
        return [id for (id,) in self._execute(_CLOSED_RUNS_QUERY, [cutoff, repository, *states])]

    def filter_existing_ids(self, record_type: type[Record], ids: Iterable[str]) -> set[str]:
        query = f"SELECT id FROM {record_type.table} WHERE id IN (SELECT value FROM json_each(?))"
        return {id for (id,) in self._execute(query, [json.dumps(list(ids))])}

    def delete_closed_runs(self, run_ids: Iterable[str], cutoff: str) -> list[str]:
        """Delete every row of those `run_ids` that are still closed, and return their ids."""
        with self._lock:
            # The rows reference each other in a cycle, and each check would scan a table.
            self._execute("PRAGMA foreign_keys = OFF")
            try:
                with self.write_transaction():
                    closed_ids = sorted(set(run_ids).intersection(self.find_closed_run_ids(cutoff)))
                    self._delete_run_rows(closed_ids)
            finally:
                self._execute("PRAGMA foreign_keys = ON")
        return closed_ids

    def _delete_run_rows(self, run_ids: list[str]) -> None:
        """Delete the runs and their receipts, then every row that references a deleted row."""
        is_listed = "IN (SELECT value FROM json_each(?))"
        for rows in (
            f"runs WHERE id {is_listed}",
            f"receipts WHERE EXISTS (SELECT 1 FROM json_tree(result) WHERE atom {is_listed})",
        ):
            self._execute(f"DELETE FROM {rows}", [json.dumps(run_ids)])
        while orphans := self._execute("PRAGMA foreign_key_check"):
            for table in {row[0] for row in orphans}:
                row_ids = json.dumps([row[1] for row in orphans if row[0] == table])
                self._execute(f"DELETE FROM {table} WHERE rowid {is_listed}", [row_ids])

    def check_integrity(self) -> list[str]:
        """Return the problems that SQLite's integrity and foreign key checks find."""
        integrity_errors = [
            row[0] for row in self._execute("PRAGMA integrity_check") if row[0] != "ok"
        ]
        orphans = self._execute("PRAGMA foreign_key_check")
        return integrity_errors + [
            f"a row of {row[0]} references a missing row of {row[2]}" for row in orphans
        ]

    def _execute_write(self, record: Record, query: str, values: list[object]) -> None:
        with self.write_transaction():
            self._execute(query, values)
            topics = (
                getattr(record, name, "") for name in ("id", "run_id", "worker_id", "consumer")
            )
            self._changed_topics.update(filter(None, topics))

    def _execute(self, query: str, values: list[object] | None = None) -> list[Any]:
        with self._lock, self._translate_errors():
            return self._get_connection().execute(query, values or ()).fetchall()

    @contextmanager
    def _open_transaction(self, begin_statement: str) -> Iterator[None]:
        with self._lock:
            connection = self._get_connection()
            if connection.in_transaction:
                yield
                return
            self._execute(begin_statement)
            try:
                yield
                self._execute("COMMIT")
                if self._changed_topics:
                    self.notify_subscribers(*self._changed_topics)
            finally:
                self._changed_topics.clear()
                connection.rollback()

    def _get_connection(self) -> sqlite3.Connection:
        if self._connection is None:
            with self._translate_errors():
                self._connection = self._open_database()
        return self._connection

    def _open_database(self) -> sqlite3.Connection:
        schema_lock_path = self.directory / "schema.lock"
        if not self._path.exists():
            with acquire_file_lock(schema_lock_path, BUSY_TIMEOUT_SECONDS):
                if not self._path.exists():
                    _create_database(self._path)
        # A new database gets this path only when it is complete, so an empty file is damage.
        # Check before connecting, because SQLite deletes the log of an empty database.
        if self._path.stat().st_size == 0:
            raise self._make_damage_error("file is empty")
        with ExitStack() as stack:
            connection = stack.enter_context(
                closing(_open_connection(self._path, sqlite3.PARSE_DECLTYPES))
            )
            (version,) = connection.execute("PRAGMA user_version").fetchone()
            if version == 0:
                raise self._make_damage_error("file has no Travis schema")
            if version < schema.VERSION:
                with (
                    acquire_file_lock(schema_lock_path, BUSY_TIMEOUT_SECONDS),
                    closing(_open_connection(self._path)) as migration_connection,
                ):
                    schema.apply_migrations(migration_connection)
            self._is_schema_newer = version > schema.VERSION
            stack.pop_all()
        return connection

    def reserve_disk_space(self) -> None:
        with suppress(OSError), (self.directory / "reserve").open("xb") as file:
            file.write(bytes(_RESERVE_BYTES))

    @contextmanager
    def _translate_errors(self) -> Iterator[None]:
        try:
            yield
        except sqlite3.IntegrityError, sqlite3.ProgrammingError:
            raise
        except sqlite3.DatabaseError as error:
            if error.sqlite_errorname.startswith(("SQLITE_NOTADB", "SQLITE_CORRUPT")):
                raise self._make_damage_error(str(error)) from None
            if error.sqlite_errorname.startswith(("SQLITE_FULL", "SQLITE_IOERR")):
                (self.directory / "reserve").unlink(missing_ok=True)
            raise TravisError(
                ErrorCode.STORE_UNAVAILABLE, f"Cannot use {self._path}: {error}."
            ) from None
        except LockBusyError:
            raise TravisError(
                ErrorCode.STORE_UNAVAILABLE,
                f"Cannot use {self._path}: another process has been creating or migrating it for "
                f"{BUSY_TIMEOUT_SECONDS} s. Retry when that process has finished.",
            ) from None

    def _make_damage_error(self, cause: str) -> TravisError:
        branch_lines = [
            f"  {repository}: {format_name_list(branches, _MAX_LISTED_BRANCHES)}"
            for repository, branches in list_existing_branches(self.directory).items()
        ]
        if branch_lines:
            work_lines = ["These branches still hold the workers' reported work:", *branch_lines]
        else:
            work_lines = ["No branch of a worker was found."]
        lines = [
            f"The store is damaged. Cannot use {self._path}: {cause}.",
            *work_lines,
            "Unreported edits are in the directories that `git worktree list` shows.",
            "Restore the file from a backup, or rename it to start with an empty store:",
            f"  mv {shlex.quote(str(self._path))} {shlex.quote(f'{self._path}.damaged')}",
        ]
        return TravisError(ErrorCode.STORE_UNAVAILABLE, "\n".join(lines))


def _open_connection(path: Path, detect_types: int = 0) -> sqlite3.Connection:
    connection = sqlite3.connect(
        path,
        timeout=BUSY_TIMEOUT_SECONDS,
        detect_types=detect_types,
        isolation_level=None,
        check_same_thread=False,
    )
    connection.executescript("PRAGMA foreign_keys = ON; PRAGMA synchronous = FULL")
    return connection


def _create_database(path: Path) -> None:
    """Build the file under a temporary name, because enabling WAL fails if there is a reader."""
    temp_path = path.with_suffix(".new")
    temp_path.touch(0o600)
    with closing(_open_connection(temp_path)) as connection:
        schema.apply_migrations(connection)
    # SQLite would apply the log of a database that was renamed or deleted to the new one.
    for suffix in ("-wal", "-shm"):
        with suppress(FileNotFoundError):
            Path(f"{path}{suffix}").replace(f"{path}.damaged{suffix}")
    temp_path.replace(path)


def _format_columns(names: Iterable[str]) -> str:
    return ", ".join(f'"{name}"' for name in names)


def _format_placeholders(count: int) -> str:
    return ", ".join("?" * count)


def _encode_row(fields: dict[str, object]) -> list[object]:
    return [
        value if isinstance(value, str | int | None) else msgspec.json.encode(value).decode()
        for value in fields.values()
    ]


def _build_conditions(filters: dict[str, object]) -> tuple[list[str], list[object]]:
    conditions: list[str] = []
    values: list[object] = []
    for name, value in filters.items():
        if value is None:
            conditions.append(f'"{name}" IS NULL')
        elif value is NOT_NULL:
            conditions.append(f'"{name}" IS NOT NULL')
        else:
            choices = value if isinstance(value, tuple) else (value,)
            conditions.append(f'"{name}" IN ({_format_placeholders(len(choices))})')
            values += choices
    return conditions, values
