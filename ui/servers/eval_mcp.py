"""The hosted tasks as MCP tools, for a model that has no checkout and no shell."""

from collections.abc import Iterator
from itertools import islice
from typing import Annotated, Any

import msgspec
import trio
from mcp import types
from mcp.server import Server
from msgspec import Meta

from travis.error_codes import ErrorCode
from travis.errors import TravisError
from travis.text import truncate_to_line
from travis.traaviis.refusal import Refusal
from travis.traaviis.refusal_codes import RefusalCode
from travis.traaviis.scoring.submissions import SubmittedCandidate
from travis.traaviis.scoring.task_service import TaskService
from travis.traaviis.storage.canonical_json import Document, encode_canonical_json
from travis.traaviis.storage.snapshots import VerifiedFiles, is_portable_path
from travis.ui.servers.mcp_base import READ_ONLY_ANNOTATIONS, define_tool, make_server

_PAGE_SIZE = 200
_PAGE_CHARACTERS = 40_000
_MAX_PATH_BYTES, _MAX_NAME_BYTES = 1000, 255
_INSTRUCTIONS = """These are coding tasks. Choose one with list_tasks, call start_task, study its \
files, and call submit_candidate once. The reward comes from tests, some of which you cannot see."""
_SUBMISSION_INSTRUCTIONS = (
    "Read the files with list_files, search_files and read_file. Then call submit_candidate once,"
    " with your change as `files` or as `patch`."
)
_SESSION_ANNOTATIONS = types.ToolAnnotations(read_only_hint=False, open_world_hint=False)
# The ORS routes and these tools report the same codes for the same errors.
_ORS_CODES: dict[str, RefusalCode] = {
    ErrorCode.NOT_FOUND: RefusalCode.ORS_TOOL_UNKNOWN,
    ErrorCode.INVALID_REQUEST: RefusalCode.ORS_BAD_REQUEST,
}

_TaskId = Annotated[str, Meta(description="From list_tasks.")]
_PathPrefix = Annotated[str, Meta(description="Only paths that start with this.")]
_Offset = Annotated[int, Meta(ge=0, le=10**9, description="A `next_offset`.")]


class _Arguments(msgspec.Struct, forbid_unknown_fields=True):
    """The arguments of a tool. A subclass's docstring is the description that the model sees."""


class _ListTasks(_Arguments):
    """List the tasks."""

    offset: _Offset = 0


class _StartTask(_Arguments):
    """Get a task's prompt, and a session."""

    task_id: _TaskId


class _ListFiles(_Arguments):
    """List the files that a task starts from."""

    task_id: _TaskId
    under: _PathPrefix = ""
    offset: _Offset = 0


class _SearchFiles(_Arguments):
    """Find the lines of a task's files that contain `text`."""

    task_id: _TaskId
    text: Annotated[str, Meta(min_length=1, description="A literal string, not a pattern.")]
    under: _PathPrefix = ""
    offset: _Offset = 0


class _ReadFile(_Arguments):
    """Read one of a task's text files."""

    task_id: _TaskId
    path: Annotated[str, Meta(description="From list_files.")]
    offset: _Offset = 0


class _SubmitCandidate(_Arguments):
    """Score a change, which ends the session. If the call times out, repeat it unchanged."""

    session_id: Annotated[str, Meta(description="From start_task.")]
    files: Annotated[
        dict[str, str],
        Meta(description="The complete new text of each changed or added file, by path."),
    ] = {}
    delete: Annotated[list[str], Meta(description="The paths of the files to delete.")] = []
    patch: Annotated[str, Meta(description="A unified diff, instead of `files` and `delete`.")] = ""
    finding: Annotated[dict[str, Any], Meta(description="Only if the prompt asks for one.")] = {}


class _EvalTools:
    def __init__(self, service: TaskService) -> None:
        self._service = service

    async def list_tasks(self, arguments: _ListTasks) -> Document:
        tasks = (
            {
                "task_id": task_id,
                "name": hosted_task.name,
                "objective": truncate_to_line(hosted_task.task.objective, 120),
            }
            for task_id, hosted_task in self._service.hosted_tasks.items()
        )
        return _paginate("tasks", tasks, arguments.offset)

    async def start_task(self, arguments: _StartTask) -> Document:
        return {
            "session_id": self._service.start_session(arguments.task_id),
            **self._service.describe_task(arguments.task_id, _SUBMISSION_INSTRUCTIONS),
        }

    async def list_files(self, arguments: _ListFiles) -> Document:
        subject = self._service.get_subject(arguments.task_id)
        return _paginate("files", _list_paths(subject, arguments.under), arguments.offset)

    async def search_files(self, arguments: _SearchFiles) -> Document:
        subject = self._service.get_subject(arguments.task_id)
        matches = _search_files(subject, arguments.under, arguments.text.encode())
        return await trio.to_thread.run_sync(_paginate, "matches", matches, arguments.offset)

    async def read_file(self, arguments: _ReadFile) -> Document:
        subject = self._service.get_subject(arguments.task_id, arguments.path)
        return await trio.to_thread.run_sync(_read_file, subject, arguments.path, arguments.offset)

    async def submit_candidate(self, arguments: _SubmitCandidate) -> Document:
        idempotency_key = _encode_json(msgspec.structs.asdict(arguments))
        return await self._service.submit(
            arguments.session_id, _parse_candidate(arguments), idempotency_key=idempotency_key
        )


def create_eval_server(service: TaskService) -> Server[Any]:
    handlers = _EvalTools(service)
    tools = [
        define_tool("list_tasks", _ListTasks, handlers.list_tasks, READ_ONLY_ANNOTATIONS),
        define_tool("start_task", _StartTask, handlers.start_task, _SESSION_ANNOTATIONS),
        define_tool("list_files", _ListFiles, handlers.list_files, READ_ONLY_ANNOTATIONS),
        define_tool("search_files", _SearchFiles, handlers.search_files, READ_ONLY_ANNOTATIONS),
        define_tool("read_file", _ReadFile, handlers.read_file, READ_ONLY_ANNOTATIONS),
        define_tool(
            "submit_candidate", _SubmitCandidate, handlers.submit_candidate, _SESSION_ANNOTATIONS
        ),
    ]
    return make_server(
        tools,
        name="trvs",
        instructions=_INSTRUCTIONS,
        encode_result=_encode_json,
        format_error=_format_error,
    )


def _encode_json(value: object) -> str:
    return encode_canonical_json(value).decode()


def _format_error(error: TravisError | OSError) -> str:
    if isinstance(error, OSError):  # its file name is a path on the server, so it is omitted
        return f"The server could not complete the call: {error.strerror}."
    if ors_code := _ORS_CODES.get(error.code):
        return f"[{ors_code}] {truncate_to_line(error.message, 300)}"
    return f"[{error.code}] {error}"


def _paginate(key: str, items: Iterator[object], offset: int) -> Document:
    page_items = list(islice(items, offset, offset + _PAGE_SIZE + 1))
    page: Document = {key: page_items[:_PAGE_SIZE]}
    if len(page_items) > _PAGE_SIZE:
        page["next_offset"] = offset + _PAGE_SIZE
    return page


def _list_paths(subject: VerifiedFiles, path_prefix: str) -> Iterator[str]:
    return (path for path in sorted(subject.digests) if path.startswith(path_prefix))


def _search_files(subject: VerifiedFiles, path_prefix: str, text: bytes) -> Iterator[str]:
    for path in _list_paths(subject, path_prefix):
        if text in (data := subject.read(path) or b"") and b"\0" not in data:
            for line_number, line in enumerate(data.split(b"\n"), 1):
                if text in line:
                    excerpt = truncate_to_line(line.decode(errors="replace"), 160)
                    yield f"{path}:{line_number}: {excerpt}"


def _read_file(subject: VerifiedFiles, path: str, offset: int) -> Document:
    if (data := subject.read(path)) is None or b"\0" in data:
        raise Refusal(RefusalCode.ORS_BAD_REQUEST, f"{path} is binary or larger than 64 MiB.")
    text, end_offset = data.decode(errors="replace"), offset + _PAGE_CHARACTERS
    page: Document = {"text": text[offset:end_offset]}
    if end_offset < len(text):
        page["next_offset"] = end_offset
    return page


def _parse_candidate(arguments: _SubmitCandidate) -> SubmittedCandidate:
    files: dict[str, bytes | None] = dict.fromkeys(arguments.delete)
    files |= {path: text.encode() for path, text in arguments.files.items()}
    if files and arguments.patch:
        message = "`patch` cannot be combined with `files` or `delete`."
        raise Refusal(RefusalCode.ORS_SUBMISSION_FIELD, message)
    for path in files:
        path_bytes = path.encode()
        is_within_limits = (
            len(path_bytes) <= _MAX_PATH_BYTES
            and max(map(len, path_bytes.split(b"/"))) <= _MAX_NAME_BYTES
        )
        if not (is_within_limits and is_portable_path(path)):
            message = f"{truncate_to_line(path, 80)!r} must be a plain path inside the subject."
            raise Refusal(RefusalCode.ORS_SUBMISSION_FIELD, message)
    return SubmittedCandidate(arguments.finding, arguments.patch.encode(), files)
