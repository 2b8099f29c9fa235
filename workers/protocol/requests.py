"""Read and validate the bodies of protocol requests."""

import os
import re
import stat
from pathlib import Path
from typing import Annotated, Any, BinaryIO, Literal
lazy import json

import msgspec
from msgspec import Meta

from travis.credentials import SECRET_PATTERN
from travis.error_codes import ErrorCode
from travis.errors import TravisError, require
from travis.json_depth import check_json_depth
from travis.mailbox.records import DEFAULT_ROUNDS, MAX_ROUNDS, DispatchKey, JsonObject
from travis.mailbox.store import Store
from travis.redact import process_redactor
from travis.workers.paths import hash_text

MAX_BODY_BYTES = 256 * 1024
_MAX_BODY_DEPTH = 32
_SECRET_KEY_PATTERN = re.compile(
    r"api[-_]?key|authorization|cookie|password|secret|token", re.IGNORECASE
)

LongText = Annotated[str, Meta(pattern=r"\S", max_length=131_072)]
SummaryText = Annotated[str, Meta(pattern=r"\S", max_length=8000)]
ItemText = Annotated[str, Meta(pattern=r"\S", max_length=4096)]
SingleLineText = Annotated[str, Meta(pattern=r"\A[^\x00\r\n]+\Z", max_length=4096)]


class RequestBody(
    msgspec.Struct, frozen=True, kw_only=True, rename="camel", forbid_unknown_fields=True
):
    pass


class RunBody(RequestBody, frozen=True, kw_only=True):
    objective: LongText
    coordinator_session_id: Annotated[str, Meta(pattern=r"\S", max_length=512)] | None = None


class Ownership(msgspec.Struct, frozen=True, rename="camel"):
    owned_paths: list[ItemText]
    forbidden_paths: list[ItemText] = []


class TaskBody(RequestBody, frozen=True, kw_only=True):
    objective: LongText
    ownership: JsonObject
    acceptance_criteria: Annotated[list[ItemText], Meta(min_length=1)]
    dependencies: list[ItemText] = []
    mode: Literal["supervised", "full_handoff"]
    max_rounds: Annotated[int, Meta(ge=1, le=MAX_ROUNDS)] = DEFAULT_ROUNDS
    commit_policy: Literal["commit", "no_commit"]
    checks: list[ItemText] = []


class ModelBody(RequestBody, frozen=True, kw_only=True):
    repository: SingleLineText
    base: Annotated[str, Meta(pattern=r"\A[^-\x00\r\n][^\x00\r\n]*\Z", max_length=512)] | None = (
        None
    )
    dotenv_path: SingleLineText | None = None
    model: SingleLineText | None = None
    thinking: SingleLineText | None = None
    agent: SingleLineText = "travis"


class WorkerBody(ModelBody, frozen=True, kw_only=True):
    workspace_mode: Literal["worktree", "current", "folder"]
    worktree_name: Annotated[str, Meta(pattern=r"\A[A-Za-z0-9][A-Za-z0-9._-]{0,63}\Z")] | None = (
        None
    )
    branch: SingleLineText | None = None


class HandoffBody(ModelBody, frozen=True, kw_only=True):
    objective: LongText
    checks: list[ItemText] | None = None
    owned_paths: list[ItemText] | None = None
    mode: Literal["supervised", "full_handoff"] = "supervised"
    max_rounds: Annotated[int, Meta(ge=1, le=MAX_ROUNDS)] = DEFAULT_ROUNDS
    commit_policy: Literal["commit", "no_commit"] = "commit"


class PromptBody(RequestBody, frozen=True, kw_only=True):
    prompt: LongText
    context: list[ItemText] = []
    required_verification: list[ItemText] = []
    parent_message_id: SingleLineText | None = None


class NotePayload(RequestBody, frozen=True, kw_only=True):
    text: SummaryText
    choices: Annotated[list[ItemText], Meta(max_length=20)] = []
    evidence: Annotated[list[ItemText], Meta(max_length=50)] = []


class NoteBody(RequestBody, frozen=True, kw_only=True):
    kind: Literal["question", "status", "heartbeat"]
    payload: NotePayload
    parent_message_id: SingleLineText | None


TextList = Annotated[
    list[Annotated[str, Meta(pattern=r"\A(?=\s*\S)[^\x00\r]*\Z", max_length=4096)]],
    Meta(max_length=200),
]


class PacketBody(RequestBody, frozen=True, kw_only=True):
    outcome: Literal["succeeded", "failed"]
    summary: SummaryText
    evidence: TextList
    changed_files: TextList
    commit: Annotated[str, Meta(pattern=r"\A[0-9a-f]{40,64}\Z")] | None
    tests: TextList
    artifacts: TextList
    failed_attempts: TextList
    blockers: TextList
    questions: TextList
    recommended_next_action: SummaryText | None


def read_request_file(path: Path, consume: bool) -> bytes:
    try:
        descriptor = os.open(path, os.O_RDONLY | os.O_NOFOLLOW | os.O_NONBLOCK)
    except FileNotFoundError:
        raise TravisError(ErrorCode.REQUEST_FILE_MISSING, f"{path} does not exist.") from None
    except OSError as error:
        raise TravisError(
            ErrorCode.UNSAFE_REQUEST_FILE,
            f"{path} is a symbolic link or is unreadable: {error.strerror}.",
        ) from None
    mode = os.fstat(descriptor).st_mode
    if not stat.S_ISREG(mode) or mode & 0o077 or not mode & 0o400:
        os.close(descriptor)
        raise TravisError(
            ErrorCode.UNSAFE_REQUEST_FILE,
            f"{path} must be a regular file of mode 600; its mode is {stat.filemode(mode)}.",
        )
    with open(descriptor, "rb") as file:
        data = read_request(file)
    if consume:
        path.unlink()
    return data


def read_request(stream: BinaryIO) -> bytes:
    data = stream.read(MAX_BODY_BYTES + 1)
    require(
        len(data) <= MAX_BODY_BYTES,
        ErrorCode.REQUEST_TOO_LARGE,
        f"The request body exceeds the limit of {MAX_BODY_BYTES // 1024} KiB.",
    )
    return data


def parse_request(data: bytes) -> JsonObject:
    def reject_duplicate_keys(pairs: list[tuple[str, Any]]) -> JsonObject:
        if len(fields := dict(pairs)) < len(pairs):
            raise ValueError("a key is repeated")
        return fields

    try:
        document = json.loads(
            check_json_depth(data.decode("utf-8-sig")), object_pairs_hook=reject_duplicate_keys
        )
        json.dumps(document, ensure_ascii=False, allow_nan=False).encode()
    except (ValueError, RecursionError) as error:
        raise TravisError(
            ErrorCode.INVALID_JSON, f"The request is not valid JSON: {error}."
        ) from None
    require(
        isinstance(document, dict), ErrorCode.INVALID_JSON, "The request must be one JSON object."
    )
    return dict(document)


def reject_secrets(store: Store, value: object, json_path: str = "$") -> None:
    """Raise if `value` contains a credential, because bodies are stored and displayed."""
    require(
        json_path.count(".") + json_path.count("[") <= _MAX_BODY_DEPTH,
        ErrorCode.INVALID_REQUEST,
        f"The request body is nested more than {_MAX_BODY_DEPTH} levels deep.",
    )
    has_secret = False
    if isinstance(value, dict):
        for key, item in value.items():
            has_secret = has_secret or bool(_SECRET_KEY_PATTERN.search(key))
            reject_secrets(store, item, f"{json_path}.{key.replace('.', '')[:40]}")
    elif isinstance(value, list):
        for index, item in enumerate(value):
            reject_secrets(store, item, f"{json_path}[{index}]")
    elif isinstance(value, str):
        has_secret = bool(
            SECRET_PATTERN.search(value)
            or process_redactor.contains_secret(value)
            or (len(value) == 48 and store.find_last(DispatchKey, capability_hash=hash_text(value)))
        )
    require(
        not has_secret,
        ErrorCode.SECRET_LIKE_INPUT,
        f"`{json_path}` appears to contain a secret. Remove it from the request.",
    )


def convert_body[T](document: object, target_type: type[T], json_path: str = "$") -> T:
    try:
        return msgspec.convert(document, target_type)
    except msgspec.ValidationError as error:
        error_message = (
            str(error)
            .replace("`$", f"`{json_path}")
            .replace("`str` matching regex '\\\\S'", "some text")
        )
        raise TravisError(ErrorCode.INVALID_REQUEST, f"{error_message}.") from None
