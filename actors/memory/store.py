"""Store facts in a private SQLite file. Every method blocks, so call it in a thread."""

import hashlib
import heapq
import os
import re
import sqlite3
from collections.abc import Iterable, Iterator
from contextlib import closing, contextmanager
from typing import Any

import msgspec
from sqlite_utils import Database
from sqlite_utils.db import Table

from travis.actors.memory.settings import MemoryScope, MemorySettings
from travis.actors.types.messages import now_ms
from travis.error_codes import ErrorCode
from travis.errors import TravisError
from travis.gitignore_walk import find_checkout_root
from travis.paths import ensure_private_directory, get_agent_directory
from travis.settings import Project

_Row = dict[str, Any]
_BUSY_TIMEOUT_SECONDS = 30
_COLUMNS = {
    "id": str,
    "owner": str,
    "size": int,
    "expires": int,
    "created": int,
    "provenance": str,
    "tags": str,  # a JSON array
    "content": str,
}
_INDEXES = {"facts_by_owner": ["owner", "size"], "facts_by_expiry": ["expires"]}


class Fact(msgspec.Struct, frozen=True, rename="camel", omit_defaults=True):
    memory_id: str
    content: str
    tags: list[str]
    provenance: str
    created_at_ms: int
    expires_at_ms: int | None = None


class FactStore:
    def __init__(self, project: Project, settings: MemorySettings) -> None:
        self._settings, self._path = settings, get_agent_directory() / "facts.sqlite3"
        root = find_checkout_root(project.directory) or project.directory
        self._owners = {"global": "global", "project": hashlib.sha256(bytes(root)).hexdigest()}

    def count_by_scope(self) -> dict[str, int]:
        """Return the number of facts in each allowed scope."""
        scopes = self._settings.allowed_scopes
        if not self._path.exists():
            return dict.fromkeys(scopes, 0)
        with self._open_table() as table:
            return {scope: self._count_facts(table, scope) for scope in scopes}

    def retain(
        self,
        scope: MemoryScope,
        content: str,
        tags: list[str],
        provenance: str,
        expires_at_ms: int | None,
    ) -> str:
        """Store a fact, and return its id.

        If `scope` already has `content`, that fact keeps its id and takes the new tags and expiry.
        """
        limits, owner, encoded_tags = self._settings, self._owners[scope], msgspec.json.encode(tags)
        if (content_bytes := len(content.encode())) > limits.max_fact_bytes:
            raise _make_limit_error(
                f"`content` has {content_bytes:,} bytes, "
                f"and memory.maxFactBytes is {limits.max_fact_bytes:,}"
            )
        with self._open_table() as table:
            duplicates = list(
                table.rows_where("owner = ? AND content = ?", [owner, content], select="id")
            )
            memory_id: str = duplicates[0]["id"] if duplicates else f"mem_{os.urandom(16).hex()}"
            row = {
                "id": memory_id,
                "owner": owner,
                "size": content_bytes + len(encoded_tags),
                "expires": expires_at_ms,
                "created": now_ms(),
                "provenance": provenance,
                "tags": encoded_tags.decode(),
                "content": content,
            }
            table.insert(row, replace=True)
            if self._count_facts(table, scope) > limits.max_facts_per_scope:
                raise _make_limit_error(
                    f"the {scope} scope has reached memory.maxFactsPerScope "
                    f"({limits.max_facts_per_scope:,}). Delete a fact first"
                )
            [totals] = table.rows_where(select="sum(size) AS size")
            if totals["size"] > limits.max_total_bytes:
                raise _make_limit_error(
                    f"the store has reached memory.maxTotalBytes ({limits.max_total_bytes:,}). "
                    "Delete a fact first"
                )
        return memory_id

    def recall(self, scope: MemoryScope, query: str) -> list[Fact]:
        """Return the facts that best match the terms of `query`, newest first among equals."""
        if not self._path.exists():
            return []
        query_terms = set(re.findall(r"\w+", query.casefold()) or query.split())

        def score_rows(rows: Iterable[_Row]) -> Iterator[tuple[int, int, _Row]]:
            for row in rows:
                text = f"{row['content']}\n{row['tags']}".casefold()
                # Weighted by length, because a short term is a substring of many others.
                score = sum(len(term) for term in query_terms if term in text)
                if score or not query_terms:
                    yield score, row["rowid"], row

        with self._open_table() as table:
            rows = table.rows_where("owner = ?", [self._owners[scope]], select="rowid, *")
            top_matches = heapq.nlargest(self._settings.recall_limit, score_rows(rows))
        return [_parse_fact(row) for _, _, row in top_matches]

    def delete(self, scope: MemoryScope, memory_id: str) -> bool:
        """Delete the fact `memory_id` from `scope`. Return whether it existed."""
        condition, parameters = "id = ? AND owner = ?", [memory_id, self._owners[scope]]
        with self._open_table() as table:
            exists = table.count_where(condition, parameters) > 0
            table.delete_where(condition, parameters)
        return exists

    def _count_facts(self, table: Table, scope: MemoryScope) -> int:
        return table.count_where("owner = ?", [self._owners[scope]])

    @contextmanager
    def _open_table(self) -> Iterator[Table]:
        """Yield the unexpired facts in a write transaction, which an exception rolls back."""
        try:
            ensure_private_directory(self._path.parent)
            self._path.touch(0o600)
            with closing(sqlite3.connect(self._path, timeout=_BUSY_TIMEOUT_SECONDS)) as connection:
                database = Database(connection, execute_plugins=False)
                # With a rollback journal and secure_delete, no file retains a deleted fact.
                database.execute("PRAGMA secure_delete = ON")
                # `Database.atomic` begins deferred, and SQLite does not wait to upgrade a lock.
                database.execute("BEGIN IMMEDIATE")
                table = database.table("facts")
                if not table.exists():
                    table.create(_COLUMNS, pk="id", not_null=_COLUMNS.keys() - {"expires"})
                    for index_name, columns in _INDEXES.items():
                        table.create_index(columns, index_name)
                table.delete_where("expires <= ?", [now_ms()])
                yield table
                connection.commit()
        except (sqlite3.DatabaseError, OSError) as error:
            cause = error.strerror if isinstance(error, OSError) else error
            raise TravisError(
                ErrorCode.STORE_UNAVAILABLE, f"Memory is unavailable: {cause}."
            ) from None


def _parse_fact(row: _Row) -> Fact:
    tags = msgspec.json.decode(row["tags"])
    return Fact(row["id"], row["content"], tags, row["provenance"], row["created"], row["expires"])


def _make_limit_error(cause: str) -> TravisError:
    return TravisError(ErrorCode.OVER_LIMIT, f"Not retained: {cause}.")
