"""The `/operations` command, which shows the active session's journal records."""

import mmap
import re
import time
from collections import Counter
from contextlib import suppress

import msgspec
import trio

from travis.actors.agent import Agent
from travis.actors.commands.command import Command, CommandResult
from travis.actors.journal.recorder import (
    get_journal_path,
    get_line_prefix,
    get_operation_id_prefix,
    load_journal_settings,
)
from travis.error_codes import ErrorCode
from travis.errors import TravisError
from travis.text import format_count, truncate_to_line

_MAX_DISPLAYED_OPERATIONS = 20


class Operation(msgspec.Struct):
    id: str
    kind: str = ""
    name: str = ""
    effects: list[str] = []
    state: str = ""
    began: int = 0
    ended: int = 0
    retries: int = 0
    input: int = 0
    output: int = 0
    cost: float = 0
    replay: str = "never"

    def merge_update(self, update: Operation) -> None:
        self.state, self.ended, self.retries = update.state, update.ended, update.retries
        self.input += update.input
        self.output += update.output
        self.cost += update.cost

    def format_summary(self) -> str:
        start_time = time.strftime("%Y-%m-%d %H:%M:%S", time.localtime(self.began / 1000))
        duration = f"{self.ended - self.began:,} ms" if self.ended else ""
        description = f"{self.kind} {self.name}"
        return f"{self.id:<16} {start_time}  {self.state:<10} {description:<20} {duration}".rstrip()


def read_operations(session_id: str) -> list[Operation]:
    """Return the session's operations. One that another process left open is `uncertain`."""
    operations: dict[str, Operation] = {}
    for line in _read_session_lines(session_id):
        with suppress(msgspec.DecodeError, UnicodeDecodeError):  # truncated by a crash
            record = msgspec.json.decode(line, type=Operation)
            if record.kind:
                operations[record.id] = record
            elif record.id in operations:
                operations[record.id].merge_update(record)
    for operation in operations.values():
        operation.state = operation.state or (
            "running" if operation.id.startswith(get_operation_id_prefix()) else "uncertain"
        )
    return list(operations.values())


def _read_session_lines(session_id: str) -> list[bytes]:
    path = get_journal_path()
    try:
        if not (path.exists() and path.stat().st_size):
            return []
        with path.open("rb") as file, mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) as data:
            return re.findall(re.escape(get_line_prefix(session_id)) + rb".*", data)
    except OSError as error:
        raise TravisError(
            ErrorCode.INVALID_FILE, f"Cannot read {path}: {error.strerror}."
        ) from None


async def _handle_operations(agent: Agent, operation_id: str) -> CommandResult:
    if load_journal_settings(agent.config.project).mode == "disabled":
        return CommandResult("The operation journal is disabled.")
    if agent.session_state.log.path is None:
        return CommandResult("This session is not saved, so it has no journal.")
    operations = await trio.to_thread.run_sync(read_operations, agent.session_state.log.id)
    if operation_id:
        if not (
            operation := next(
                (operation for operation in operations if operation.id == operation_id), None
            )
        ):
            raise TravisError(
                ErrorCode.NOT_FOUND,
                f"This session has no operation {truncate_to_line(operation_id, 40)}.",
            )
        fields = msgspec.structs.asdict(operation) | {"effects": ", ".join(operation.effects)}
        return CommandResult(
            "\n".join(f"{name}: {v}" for name, v in fields.items() if v), operation
        )
    uncertain_operations = [
        operation
        for operation in operations[:-_MAX_DISPLAYED_OPERATIONS]
        if operation.state == "uncertain"
    ]
    displayed_operations = (
        uncertain_operations[-_MAX_DISPLAYED_OPERATIONS:] + operations[-_MAX_DISPLAYED_OPERATIONS:]
    )
    state_counts = Counter(operation.state for operation in operations)
    totals = "".join(f", {state_count:,} {state}" for state, state_count in state_counts.items())
    lines = [
        f"{format_count(len(operations), 'operation')}{totals}.",
        *(operation.format_summary() for operation in displayed_operations),
    ]
    if state_counts["uncertain"]:
        lines.append("An uncertain operation may or may not have taken effect. None is run again.")
    return CommandResult(
        "\n".join(lines), {"states": dict(state_counts), "operations": displayed_operations}
    )


OPERATIONS_COMMAND = Command(
    "operations", "[ID]", "Show this session's requests and tool calls", _handle_operations
)
