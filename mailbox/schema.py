"""The store's migrations. Append to `MIGRATIONS`; never change the effect of a released one."""

import sqlite3
from collections.abc import Callable

lazy from sqlite_utils import Database, Migrations

type Migration = Callable[[Database], None]

_COMMON_COLUMNS = "id TEXT PRIMARY KEY, created_at TEXT NOT NULL, updated_at TEXT NOT NULL"
_RUN_ID_COLUMN = "run_id TEXT NOT NULL REFERENCES runs"
_TASK_ID_COLUMN = "task_id TEXT NOT NULL REFERENCES tasks"

# The store decodes a column whose declared type is `JSON TEXT`. sqlite-utils cannot declare that
# type, so the columns are SQL. For the same reason, a migration must not call `Table.transform`.
_FIRST_TABLES = {
    "runs": """
        objective TEXT NOT NULL, coordinator_session_id TEXT, status TEXT NOT NULL,
        repository TEXT, jobs INTEGER, budget JSON TEXT NOT NULL, conducting INTEGER NOT NULL,
        search_path TEXT
    """,
    "tasks": f"""
        {_RUN_ID_COLUMN}, name TEXT NOT NULL, definition JSON TEXT NOT NULL,
        parent_id TEXT REFERENCES tasks, launch JSON TEXT, status TEXT NOT NULL,
        prompt_count INTEGER NOT NULL, prompt_limit INTEGER NOT NULL, base TEXT, start TEXT,
        budget JSON TEXT NOT NULL, spend JSON TEXT NOT NULL, verdict TEXT, approved_at TEXT,
        landed_at TEXT, landed_as TEXT, discarded_at TEXT
    """,
    "workers": f"""
        {_RUN_ID_COLUMN}, {_TASK_ID_COLUMN}, launch JSON TEXT NOT NULL, workspace TEXT NOT NULL,
        status TEXT NOT NULL, generation INTEGER NOT NULL, restarts INTEGER NOT NULL,
        retained INTEGER NOT NULL, in_turn INTEGER NOT NULL, resumable INTEGER NOT NULL,
        pid INTEGER, host TEXT, session_id TEXT, session_path TEXT, model TEXT, sandbox TEXT,
        first_port INTEGER, touched JSON TEXT NOT NULL
    """,
    "dispatches": f"""
        {_RUN_ID_COLUMN}, {_TASK_ID_COLUMN}, worker_id TEXT NOT NULL REFERENCES workers,
        round INTEGER NOT NULL, prompt JSON TEXT NOT NULL,
        parent_message_id TEXT REFERENCES messages, status TEXT NOT NULL, accepted_at TEXT,
        settled_at TEXT, chain_length INTEGER NOT NULL, chain_head TEXT, UNIQUE (task_id, round)
    """,
    "keys": """
        dispatch_id TEXT NOT NULL REFERENCES dispatches,
        worker_id TEXT NOT NULL REFERENCES workers, generation INTEGER NOT NULL,
        capability_hash TEXT NOT NULL
    """,
    "messages": f"""
        {_RUN_ID_COLUMN}, {_TASK_ID_COLUMN}, dispatch_id TEXT REFERENCES dispatches,
        sender TEXT NOT NULL, kind TEXT NOT NULL, payload JSON TEXT NOT NULL,
        parent_id TEXT REFERENCES messages, inferred INTEGER NOT NULL, "commit" TEXT,
        sequence INTEGER, previous TEXT, key TEXT, signature TEXT
    """,
    "deliveries": f"""
        {_RUN_ID_COLUMN}, {_TASK_ID_COLUMN}, message_id TEXT NOT NULL REFERENCES messages,
        consumer TEXT NOT NULL, held_by TEXT, count INTEGER NOT NULL, delivered_at TEXT,
        acknowledged_at TEXT
    """,
    "verdicts": f"""
        {_RUN_ID_COLUMN}, {_TASK_ID_COLUMN}, dispatch_id TEXT REFERENCES dispatches,
        chain_head TEXT, definition JSON TEXT NOT NULL, findings JSON TEXT NOT NULL,
        final INTEGER NOT NULL, approved INTEGER NOT NULL, key TEXT NOT NULL,
        signature TEXT NOT NULL
    """,
    "receipts": """
        digest TEXT NOT NULL, result JSON TEXT NOT NULL
    """,
}
_FIRST_INDEXES = {
    "runs_by_repository": ("runs", ["repository"]),
    "runs_by_session": ("runs", ["coordinator_session_id"]),
    "runs_by_conducting": ("runs", ["conducting"]),
    "tasks_by_run": ("tasks", ["run_id"]),
    "tasks_by_parent": ("tasks", ["parent_id"]),
    "workers_by_run": ("workers", ["run_id"]),
    "workers_by_task": ("workers", ["task_id"]),
    "workers_by_status": ("workers", ["status"]),
    "dispatches_by_run": ("dispatches", ["run_id"]),
    "dispatches_by_worker": ("dispatches", ["worker_id"]),
    "keys_by_dispatch": ("keys", ["dispatch_id"]),
    "keys_by_capability": ("keys", ["capability_hash"]),
    "messages_by_dispatch": ("messages", ["dispatch_id", "kind"]),
    "messages_by_task": ("messages", ["task_id", "kind"]),
    "verdicts_by_task": ("verdicts", ["task_id"]),
}
# SQL, because `Table.create_index` has no WHERE clause.
_FIRST_PARTIAL_INDEXES = (
    "workers_by_pid ON workers (pid) WHERE pid IS NOT NULL",
    "messages_by_parent ON messages (parent_id) WHERE parent_id IS NOT NULL",
    "unread ON deliveries (run_id, consumer) WHERE acknowledged_at IS NULL",
    "held ON deliveries (held_by) WHERE held_by IS NOT NULL",
)


def _create_first_tables(database: Database) -> None:
    for table_name, columns in _FIRST_TABLES.items():
        database.execute(f"CREATE TABLE {table_name} ({_COMMON_COLUMNS}, {columns})")
    for index_name, (table_name, column_names) in _FIRST_INDEXES.items():
        database.table(table_name).create_index(column_names, index_name)
    for definition in _FIRST_PARTIAL_INDEXES:
        database.execute(f"CREATE INDEX {definition}")


def _add_cluster_columns(database: Database) -> None:
    database.execute("ALTER TABLE workers ADD COLUMN slot TEXT")
    database.execute("ALTER TABLE workers ADD COLUMN placement JSON TEXT")
    database.execute("CREATE INDEX workers_by_slot ON workers (slot) WHERE slot IS NOT NULL")


def _add_task_revisions(database: Database) -> None:
    """Number the writes to a run's tasks, so that a reader can fetch only those that changed."""
    database.execute("ALTER TABLE tasks ADD COLUMN revision INTEGER NOT NULL DEFAULT 1")
    database.table("tasks").create_index(["run_id", "revision"], "tasks_by_revision")
    for event in ("INSERT", "UPDATE"):
        database.execute(f"""
            CREATE TRIGGER tasks_revision_{event.lower()} AFTER {event} ON tasks BEGIN
                UPDATE tasks
                SET revision = (SELECT max(revision) + 1 FROM tasks WHERE run_id = new.run_id)
                WHERE rowid = new.rowid;
            END
        """)


def _add_pull_requests(database: Database) -> None:
    database.execute("ALTER TABLE tasks ADD COLUMN pull_request_id TEXT")
    database.execute(f"""
        CREATE TABLE pull_requests (
            {_COMMON_COLUMNS}, {_RUN_ID_COLUMN}, {_TASK_ID_COLUMN} UNIQUE,
            target JSON TEXT NOT NULL, branch TEXT NOT NULL, round_limit INTEGER NOT NULL,
            round_count INTEGER NOT NULL, state TEXT NOT NULL, number INTEGER, url TEXT,
            intended_push JSON TEXT, last_push JSON TEXT, attempted_verdict_id TEXT,
            described_verdict_id TEXT, body_hash TEXT, checks TEXT,
            unresolved_thread_count INTEGER NOT NULL, has_conflict INTEGER NOT NULL, problem TEXT,
            poll_interval REAL NOT NULL, next_poll_time REAL NOT NULL, retry_time REAL NOT NULL
        )
    """)
    database.execute(f"""
        CREATE TABLE pull_request_events (
            {_COMMON_COLUMNS}, {_RUN_ID_COLUMN}, {_TASK_ID_COLUMN}, kind TEXT NOT NULL,
            round INTEGER NOT NULL, base_commit TEXT NOT NULL, discussion_id TEXT,
            comment_url TEXT, reply_number INTEGER, replied_at TEXT
        )
    """)
    database.table("pull_requests").create_index(["run_id"], "pull_requests_by_run")
    database.table("pull_request_events").create_index(["task_id"], "pull_request_events_by_task")


def _add_provider_waits(database: Database) -> None:
    database.execute(
        f"CREATE TABLE provider_accounts ({_COMMON_COLUMNS}, state JSON TEXT NOT NULL)"
    )
    database.execute("ALTER TABLE tasks ADD COLUMN wait JSON TEXT")
    database.execute("ALTER TABLE tasks ADD COLUMN contributions JSON TEXT NOT NULL DEFAULT '[]'")
    database.execute("CREATE INDEX waiting_tasks ON tasks (verdict) WHERE wait IS NOT NULL")


MIGRATIONS: dict[str, Migration] = {
    "first_tables": _create_first_tables,
    "cluster_columns": _add_cluster_columns,
    "task_revisions": _add_task_revisions,
    "pull_requests": _add_pull_requests,
    "provider_waits": _add_provider_waits,
}
VERSION = len(MIGRATIONS)


def apply_migrations(connection: sqlite3.Connection) -> None:
    """Enable WAL and apply the pending migrations. Each commits with the record that it ran."""
    database = Database(connection, execute_plugins=False)
    database.enable_wal()
    migrations = Migrations("travis")
    for version, (name, migration) in enumerate(MIGRATIONS.items(), 1):
        migrations(name=name)(_add_version_update(migration, version))
    migrations.apply(database)


def _add_version_update(migration: Migration, version: int) -> Migration:
    def apply_migration(database: Database) -> None:
        migration(database)
        # The store compares this with `VERSION` without importing sqlite-utils.
        database.execute(f"PRAGMA user_version = {version}")

    return apply_migration
