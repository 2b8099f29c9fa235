"""The protocol's command table, argument parsing and response envelope."""

import os
import re
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any, BinaryIO, NamedTuple

from travis.error_codes import ErrorCode
from travis.errors import TravisError, require
from travis.mailbox.records import JsonObject
from travis.mailbox.store import Store
from travis.redact import register_project_secrets
from travis.workers.config import MAX_WORKERS_FOR_MODEL
from travis.workers.env_variables import CAPABILITY_VARIABLE, WORKER_VARIABLE
from travis.workers.lifecycle.rpc_client import Request, call_socket
from travis.workers.paths import open_store
from travis.workers.protocol import requests
from travis.workers.protocol.context import CommandContext
from travis.workers.protocol.serializers import PROTOCOL_VERSION
lazy from travis.workers.protocol.handlers import dispatches, reports, runs, worker_queries, workers
lazy from travis.workers.runners.context import WorkerContext

_KEY_USAGE = "--idempotency-key KEY"
_BODY_USAGE = f"--request-file FILE [--consume-request-file] {_KEY_USAGE}"
_PAGE_USAGE = "[--limit N] [--after ID]"
_WAIT_USAGE = "[--wait-seconds N]"
_RUN_USAGE, _TASK_USAGE, _WORKER_USAGE, _DISPATCH_USAGE, _MESSAGE_USAGE = (
    f"--{kind}-id {kind.upper()}_ID" for kind in ("run", "task", "worker", "dispatch", "message")
)


class ProtocolCommand(NamedTuple):
    # A function, so that a call imports only the module of its own handler.
    get_handler: Callable[[], Callable[[CommandContext], JsonObject]] | None
    usage: str  # also the grammar for parsing the arguments


COMMANDS = {
    "guide": ProtocolCommand(None, ""),  # `execute_command` answers it without a store
    "run-create": ProtocolCommand(lambda: runs.handle_run_create, _BODY_USAGE),
    "run-show": ProtocolCommand(lambda: runs.handle_run_show, _RUN_USAGE),
    "run-list": ProtocolCommand(lambda: runs.handle_run_list, _PAGE_USAGE),
    "task-create": ProtocolCommand(lambda: runs.handle_task_create, f"{_RUN_USAGE} {_BODY_USAGE}"),
    "task-show": ProtocolCommand(lambda: runs.handle_task_show, _TASK_USAGE),
    "task-list": ProtocolCommand(lambda: runs.handle_task_list, f"{_RUN_USAGE} {_PAGE_USAGE}"),
    "worker-start": ProtocolCommand(
        lambda: workers.handle_worker_start,
        f"{_TASK_USAGE} {_BODY_USAGE} [--max-workers N]",
    ),
    "worker-show": ProtocolCommand(lambda: worker_queries.handle_worker_show, _WORKER_USAGE),
    "worker-list": ProtocolCommand(
        lambda: worker_queries.handle_worker_list, f"[{_RUN_USAGE}] {_PAGE_USAGE}"
    ),
    "dispatch-start": ProtocolCommand(
        lambda: dispatches.handle_dispatch_start,
        f"{_TASK_USAGE} {_WORKER_USAGE} {_BODY_USAGE}",
    ),
    "dispatch-show": ProtocolCommand(lambda: dispatches.handle_dispatch_show, _DISPATCH_USAGE),
    "dispatch-wait": ProtocolCommand(
        lambda: dispatches.handle_dispatch_wait, f"{_DISPATCH_USAGE} {_WAIT_USAGE}"
    ),
    "worker-complete": ProtocolCommand(
        lambda: reports.handle_worker_report, f"{_DISPATCH_USAGE} {_BODY_USAGE}"
    ),
    "worker-fail": ProtocolCommand(
        lambda: reports.handle_worker_report, f"{_DISPATCH_USAGE} {_BODY_USAGE}"
    ),
    "message-send": ProtocolCommand(
        lambda: reports.handle_message_send, f"{_DISPATCH_USAGE} {_BODY_USAGE}"
    ),
    "message-check": ProtocolCommand(
        lambda: dispatches.handle_message_check, f"{_RUN_USAGE} {_WAIT_USAGE} [--limit N]"
    ),
    "message-ack": ProtocolCommand(
        lambda: dispatches.handle_message_ack, f"{_MESSAGE_USAGE} {_KEY_USAGE}"
    ),
    "message-reply": ProtocolCommand(
        lambda: dispatches.handle_message_reply, f"{_MESSAGE_USAGE} {_BODY_USAGE}"
    ),
    "dispatch-cancel": ProtocolCommand(
        lambda: dispatches.handle_dispatch_cancel, f"{_DISPATCH_USAGE} {_KEY_USAGE}"
    ),
    "dispatch-abandon": ProtocolCommand(
        lambda: dispatches.handle_dispatch_abandon, f"{_DISPATCH_USAGE} {_KEY_USAGE}"
    ),
    "worker-retain": ProtocolCommand(
        lambda: workers.handle_worker_retain, f"{_WORKER_USAGE} {_KEY_USAGE}"
    ),
    "worker-release": ProtocolCommand(
        lambda: workers.handle_worker_release, f"{_WORKER_USAGE} {_KEY_USAGE}"
    ),
    "recover": ProtocolCommand(lambda: workers.handle_recover, f"{_RUN_USAGE} [--inspect-only]"),
    "worker-resume": ProtocolCommand(
        lambda: workers.handle_worker_resume,
        f"{_WORKER_USAGE} {_KEY_USAGE} [--max-workers N]",
    ),
    "handoff": ProtocolCommand(lambda: runs.handle_handoff, f"{_BODY_USAGE} {_WAIT_USAGE}"),
}
_ADDITIONAL_COMMANDS = ("worker-resume", "handoff")
_WORKER_COMMAND_PATTERN = re.compile(
    r"worker-(complete|fail)|message-send|(run|task|worker|dispatch)-show|(run|task|worker)-list"
)
_NEXT_ACTIONS = {
    "run-create": "Define the work with task-create.",
    "task-create": "Start a worker for it with worker-start.",
    "worker-start": "Give it the task with dispatch-start.",
    "dispatch-start": "If supervised, wait with message-check or dispatch-wait.",
    "message-send": "After a question, end your turn. The answer comes as a prompt.",
    "message-reply": "Wait with message-check.",
    "worker-complete": "End your turn.",
    "worker-fail": "End your turn.",
}
_NUMERIC_FLAGS = {
    "--limit": (int, 1, 50),
    "--wait-seconds": (float, 0, 60),
    "--max-workers": (int, 1, MAX_WORKERS_FOR_MODEL),
}


def build_envelope(
    command: str, result: JsonObject | None = None, error: TravisError | None = None
) -> JsonObject:
    return {
        "ok": error is None,
        "schemaVersion": 1,
        "protocolVersion": PROTOCOL_VERSION,
        "command": command,
        **(
            {"error": {"code": error.code, "message": error.message}}
            if error
            else {"result": result}
        ),
        "nextActions": [_NEXT_ACTIONS[command]] if command in _NEXT_ACTIONS and not error else [],
    }


def execute_command(command: str, arguments: Sequence[str], stdin: BinaryIO) -> JsonObject:
    """Run `command` and return the `result` of its envelope."""
    require(
        command in COMMANDS,
        ErrorCode.INVALID_ARGUMENTS,
        f"Unknown command {command}. Run `guide` to list the commands.",
    )
    flags = _parse_flags(arguments, COMMANDS[command].usage)
    if command == "guide":
        return {
            "commands": [name for name in COMMANDS if name not in _ADDITIONAL_COMMANDS],
            "additions": _ADDITIONAL_COMMANDS,
            "invocation": 'python3 "$TRAVIS234_ORCHESTRATION_HELPER" <command> [arguments]',
            "signatures": {
                name: f"{name} {usage}".strip() for name, (_, usage) in COMMANDS.items()
            },
        }
    body: JsonObject = {}
    if (request_file := flags.get("--request-file")) == "-":
        body = requests.parse_request(requests.read_request(stdin))
    elif request_file:
        consume = "--consume-request-file" in flags
        body = requests.parse_request(requests.read_request_file(Path(request_file), consume))
    request = Request(command, list(arguments), body, os.environ.get(CAPABILITY_VARIABLE, ""))
    if socket_path := os.environ.get(WORKER_VARIABLE):
        return dict(call_socket(socket_path, request))
    return route_request(open_store(), request)


def route_request(
    store: Store, request: Request, worker_context: WorkerContext | None = None
) -> JsonObject:
    """Run `request`. `worker_context` is set if the request arrived on a worker's socket."""
    require(
        worker_context is None or _WORKER_COMMAND_PATTERN.fullmatch(request.command),
        ErrorCode.NESTED_WORKER,
        f"A worker cannot run {request.command[:40]}. It can only report, show and list.",
    )
    get_handler = COMMANDS[request.command].get_handler
    assert get_handler
    return get_handler()(_build_command_context(store, request, worker_context))


def _parse_flags(arguments: Sequence[str], usage: str) -> dict[str, str]:
    grammar = {
        flag: (not optional, bool(value))
        for optional, flag, value in re.findall(r"(\[?)(--[a-z-]+)( [A-Z])?", usage)
    }
    flags: dict[str, str] = {}
    tokens: Iterator[str] = iter(arguments)
    for token in tokens:
        flag, equals, value = token.partition("=")
        require(
            flag in grammar,
            ErrorCode.INVALID_ARGUMENTS,
            f"Unknown argument {flag[:40]}. Usage: {usage}",
        )
        _, takes_value = grammar[flag]
        flags[flag] = value if equals or not takes_value else next(tokens, "")
        require(
            bool(flags[flag]) == takes_value,
            ErrorCode.INVALID_ARGUMENTS,
            f"{flag} {'requires a' if takes_value else 'takes no'} value. Usage: {usage}",
        )
    missing_flags = [
        flag for flag, (required, _) in grammar.items() if required and flag not in flags
    ]
    require(
        not missing_flags,
        ErrorCode.INVALID_ARGUMENTS,
        f"Missing {', '.join(missing_flags)}. Usage: {usage}",
    )
    return flags


def _build_command_context(
    store: Store, request: Request, worker_context: WorkerContext | None
) -> CommandContext:
    flags = _parse_flags(request.arguments, COMMANDS[request.command].usage)
    record_ids = {
        flag.removeprefix("--").removesuffix("-id"): value
        for flag, value in flags.items()
        if flag.endswith("-id")
    }
    for kind, record_id in record_ids.items():
        require(
            re.fullmatch(f"{kind}_[0-9a-f]{{24}}", record_id),
            ErrorCode.INVALID_ID,
            f"--{kind}-id must be `{kind}_` followed by 24 hexadecimal digits.",
        )
    numeric_options: dict[str, Any] = {
        flag.removeprefix("--").replace("-", "_"): _parse_numeric_flag(flag, value)
        for flag, value in flags.items()
        if flag in _NUMERIC_FLAGS
    }
    idempotency_key = flags.get("--idempotency-key", "none")
    is_valid_key = re.fullmatch(r"[A-Za-z0-9][A-Za-z0-9._:-]{0,127}", idempotency_key)
    require(
        is_valid_key,
        ErrorCode.INVALID_IDEMPOTENCY_KEY,
        "--idempotency-key must be 1 to 128 letters, digits or the characters . _ : -, "
        "and must start with a letter or a digit.",
    )
    if request.body:
        register_project_secrets(Path.cwd())
    requests.reject_secrets(store, idempotency_key, "--idempotency-key")
    requests.reject_secrets(store, request.body)
    return CommandContext(
        store=store,
        request=request,
        worker_context=worker_context,
        record_ids=record_ids,
        idempotency_key=idempotency_key,
        after_id=flags.get("--after"),
        inspect_only="--inspect-only" in flags,
        **numeric_options,
    )


def _parse_numeric_flag(flag: str, text: str) -> float:
    number_type, minimum, maximum = _NUMERIC_FLAGS[flag]
    try:
        if minimum <= (number := number_type(text)) <= maximum:
            return float(number) if number_type is float else int(number)
    except ValueError:
        pass
    raise TravisError(
        ErrorCode.INVALID_ARGUMENTS,
        f"{flag} must be a number from {minimum} to {maximum}, not {text[:40]!r}.",
    )
