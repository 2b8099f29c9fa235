"""The ORS routes of TRAAVIIS, and three additional routes that serve the subject."""

import json
import tarfile
from collections.abc import Iterator

from travis.traaviis.refusal import Refusal
from travis.traaviis.refusal_codes import RefusalCode
from travis.traaviis.scoring import finding_verifier
from travis.traaviis.scoring.submissions import SubmittedCandidate
from travis.traaviis.scoring.task_service import TaskService, format_result_summary
from travis.traaviis.sessions import SUBMISSION_RUNNER
from travis.traaviis.storage.canonical_json import Document, encode_canonical_json, parse_json
from travis.traaviis.storage.file_hashing import CHUNK_BYTES
from travis.traaviis.storage.snapshots import SYMLINK_MODE, VerifiedFiles
from travis.ui.servers.http_middleware import HttpRequest, send_json, send_stream

BASE_PATH = "/ors/v1"
_TOOL_NAME = "submit_candidate"
_SUBMISSION_VERSION = "traaviis.remote-submission.v1"
_SUBMISSION_FIELDS = {
    "submission_version": {"const": _SUBMISSION_VERSION},
    "finding": {"type": ["object", "null"]},
    "patch": {"type": ["string", "null"]},
}
_SUPPORTED_OPERATIONS = ("list_tasks", "start", "finalize", "close")
_UNSUPPORTED_OPERATIONS = ("observe", "step", "reset")


async def handle_request(service: TaskService, request: HttpRequest) -> None:
    path, send = request.scope["path"], request.send
    segments = path.removeprefix(BASE_PATH).removesuffix("/").split("/")[1:]
    match [request.scope["method"], *segments] if f"{path}/".startswith(f"{BASE_PATH}/") else []:
        case ["GET"] | ["GET", "describe"]:
            await send_json(send, _describe_server(service))
        case ["GET", "tasks"]:
            await send_json(send, {"tasks": list(service.hosted_tasks)})
        case ["GET", "tasks", task_id, *subpath]:
            await _handle_task_request(service, task_id, subpath, request)
        case ["POST", "sessions"]:
            await send_json(send, _start_session(service, _parse_body(request)), 201)
        case ["POST", "sessions", session_id, "call_tool"]:
            await send_json(send, await _call_tool(service, session_id, request))
        case ["POST", "sessions", _, operation] if operation in _UNSUPPORTED_OPERATIONS:
            message = f"{operation} is not supported: a session accepts one candidate."
            detail = {"operation": operation, "supported": _SUPPORTED_OPERATIONS}
            raise Refusal(RefusalCode.KERNEL_OPERATION_UNSUPPORTED, message, **detail)
        case ["DELETE", "sessions", session_id]:
            service.close_session(session_id)
            await send_json(send, {"session_id": session_id, "closed": True})
        case _:
            raise make_not_found_error()


def make_not_found_error() -> Refusal:
    return Refusal(RefusalCode.ORS_NOT_FOUND, "There is no such route.")


def _describe_server(service: TaskService) -> Document:
    def get_common_value(values: set[object]) -> object:
        return values.pop() if len(values) == 1 else None

    hosted_tasks = service.hosted_tasks.values()
    schema = {"type": "object", "properties": _SUBMISSION_FIELDS, "additionalProperties": False}
    tool = {
        "name": _TOOL_NAME,
        "description": "Submit the session's one candidate, and get its reward.",
        "input_schema": {**schema, "required": list(_SUBMISSION_FIELDS)},
    }
    return {
        "ors_profile_version": "traaviis.ors-profile.v1",
        "kernel_version": "traaviis.episode-kernel.v1",
        "substrate_profile": get_common_value(
            {hosted_task.task.document.get("substrate_profile") for hosted_task in hosted_tasks}
        ),
        "env_id": get_common_value({hosted_task.env_id for hosted_task in hosted_tasks}),
        "runner_profile": SUBMISSION_RUNNER,
        "submission_version": _SUBMISSION_VERSION,
        "tools": [tool],
        "operations": dict.fromkeys(_SUPPORTED_OPERATIONS, True)
        | dict.fromkeys(_UNSUPPORTED_OPERATIONS, False),
        "interactive": False,
        "tasks": list(service.hosted_tasks),
    }


async def _handle_task_request(
    service: TaskService, task_id: str, subpath: list[str], request: HttpRequest
) -> None:
    subject, send = service.get_subject(task_id), request.send
    match subpath:
        case []:
            instructions = (
                f"The files are at {BASE_PATH}/tasks/{task_id}/subject.tar. "
                f'Call {_TOOL_NAME} once, with a "submission_version" of "{_SUBMISSION_VERSION}" '
                'and your change as "patch", a unified diff.'
            )
            submission_schema = {
                "submission_version": _SUBMISSION_VERSION,
                "patch": "...",
                **json.loads(finding_verifier.FINDING_FORMAT),
            }
            await send_json(
                send,
                {
                    **service.describe_task(task_id, instructions),
                    "submission_schema": submission_schema,
                },
            )
        case ["subject"]:
            files = {
                path: {"digest": digest, "mode": subject.modes[path]}
                for path, digest in subject.digests.items()
            }
            await send_json(send, {"task_id": task_id, "files": files})
        case ["subject.tar"]:
            await send_stream(send, "application/x-tar", _coalesce_chunks(_stream_tar(subject)))
        case ["subject", *_]:
            path = "/".join(subpath[1:])
            chunks = service.get_subject(task_id, path).stream(path)
            await send_stream(send, "application/octet-stream", iter(chunks))
        case _:
            raise make_not_found_error()


def _stream_tar(subject: VerifiedFiles) -> Iterator[bytes]:
    """Yield `subject` as a tar stream. `tarfile` only writes to files, without backpressure."""
    for path, mode in sorted(subject.modes.items()):
        entry = tarfile.TarInfo(path)
        if mode == SYMLINK_MODE:
            entry.type, entry.linkname = tarfile.SYMTYPE, b"".join(subject.stream(path)).decode()
            yield entry.tobuf()
            continue
        entry.mode = 0o755 if int(mode, 8) & 0o100 else 0o644
        entry.size = sum(map(len, subject.stream(path)))
        yield entry.tobuf()
        yield from subject.stream(path)
        yield bytes(-entry.size % tarfile.BLOCKSIZE)
    yield bytes(2 * tarfile.BLOCKSIZE)


def _coalesce_chunks(chunks: Iterator[bytes]) -> Iterator[bytes]:
    """Merge small `chunks`, because reading each one costs a thread switch."""
    buffer = bytearray()
    for chunk in chunks:
        buffer += chunk
        if len(buffer) >= CHUNK_BYTES:
            yield bytes(buffer)
            buffer.clear()
    yield bytes(buffer)


def _parse_body(request: HttpRequest) -> Document:
    try:
        body = parse_json(request.body or b"{}")
    except ValueError as error:
        raise Refusal(
            RefusalCode.ORS_BAD_REQUEST, f"The body is not valid JSON: {error}."
        ) from None
    if not isinstance(body, dict):
        raise Refusal(RefusalCode.ORS_BAD_REQUEST, "The body must be a JSON object.")
    try:
        encode_canonical_json(body)
    except Refusal as error:
        raise Refusal(RefusalCode.ORS_BAD_REQUEST, error.message) from None
    return body


def _start_session(service: TaskService, body: Document) -> Document:
    if not (isinstance(task_id := body.get("task_id"), str) and task_id):
        raise Refusal(RefusalCode.ORS_BAD_REQUEST, '"task_id" must be a non-empty string.')
    return {
        "session_id": service.start_session(task_id),
        "task_id": task_id,
        "finished": False,
        "tool": _TOOL_NAME,
    }


async def _call_tool(service: TaskService, session_id: str, request: HttpRequest) -> Document:
    body = _parse_body(request)
    if body.get("tool") != _TOOL_NAME:
        raise Refusal(RefusalCode.ORS_TOOL_UNKNOWN, f'The only "tool" is {_TOOL_NAME}.')
    service.require_session(session_id)
    idempotency_key = request.headers.get("idempotency-key")
    result = await service.submit(
        session_id, _parse_candidate(body.get("arguments")), idempotency_key
    )
    return {"blocks": [{"type": "text", "text": format_result_summary(result)}], **result}


def _parse_candidate(arguments: object) -> SubmittedCandidate:
    if not isinstance(arguments, dict):
        raise Refusal(RefusalCode.ORS_SUBMISSION_MALFORMED, '"arguments" must be an object.')
    if arguments.get("submission_version") != _SUBMISSION_VERSION:
        raise Refusal(
            RefusalCode.ORS_SUBMISSION_VERSION,
            f'"submission_version" must be "{_SUBMISSION_VERSION}".',
        )
    if unknown_fields := sorted(arguments.keys() - _SUBMISSION_FIELDS.keys()):
        message = "A submission may contain only `submission_version`, `finding` and `patch`."
        raise Refusal(RefusalCode.ORS_SUBMISSION_FIELD, message, fields=unknown_fields[:20])
    finding, patch = arguments.get("finding"), arguments.get("patch")
    if not (isinstance(finding, dict | None) and isinstance(patch, str | None)):
        raise Refusal(
            RefusalCode.ORS_SUBMISSION_TYPE, '"finding" must be an object, and "patch" a string.'
        )
    return SubmittedCandidate(finding or {}, patch.encode() if patch else None)
