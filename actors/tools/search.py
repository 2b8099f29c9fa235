"""The `grep`, `find` and `ls` tools."""

import re
import subprocess
import sys
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Annotated
lazy import shutil

import msgspec
import trio
lazy from pathspec import GitIgnoreSpec

from travis.actors import artifacts
from travis.actors.processes.job import open_anonymous_file
from travis.actors.tools.base import (
    MAX_BYTES,
    PositiveInt,
    ToolArguments,
    ToolError,
    Workspace,
    define_tool,
    make_listing_result,
)
from travis.actors.types.tool_result import ToolResult
from travis.gitignore_walk import find_checkout_root, list_directory_names, walk_unignored_paths
from travis.redact import redact_excerpt
from travis.supervisor import process
lazy from travis.git import SAFE_GIT_OPTIONS, GitError, discover_repository, run_git

MAX_LINE_LENGTH = 500
_GREP_TIMEOUT_SECONDS = 60


class GrepArguments(ToolArguments, frozen=True, rename="camel"):
    """Search file contents with a regular expression. Obeys .gitignore."""

    pattern: str
    path: str = "."
    glob: str | None = None
    ignore_case: bool = False
    literal: bool = False
    context: Annotated[int, msgspec.Meta(ge=0, le=1000)] = 0
    limit: PositiveInt = 100


class FindArguments(ToolArguments, frozen=True):
    """Find files by a glob, such as `*.py` or `src/**/test_*`. Obeys .gitignore."""

    pattern: str
    path: str = "."
    limit: PositiveInt = 1000


class LsArguments(ToolArguments, frozen=True):
    """List a directory."""

    path: str = "."
    limit: PositiveInt = 500


def _expand_globs(pattern: str) -> list[str]:
    """Return the brace expansions of `pattern`, unanchored unless it starts with `./` or `/`."""
    if (braces := re.search(r"\{([^{}]*)\}", pattern)) and pattern.count("{") <= 3:
        head, tail = pattern[: braces.start()], pattern[braces.end() :]
        return [
            glob
            for alternative in braces[1].split(",")
            for glob in _expand_globs(head + alternative + tail)
        ]
    anchored = pattern.startswith(("./", "/"))
    return [pattern.partition("/")[2] if anchored else f"**/{pattern}"]


def _resolve_existing_path(workspace: Workspace, path_text: str) -> Path:
    path = workspace.resolve_path(path_text).resolve()
    if not path.exists():
        raise ToolError(f"{path} does not exist.")
    return path


def _build_git_grep_command(args: GrepArguments, target: Path) -> tuple[Path, list[str]]:
    """Return (working directory, argv). `git grep` is parallel and always installed."""
    directory = target if target.is_dir() else target.parent
    # Ignore rules do not apply to an explicitly named file or ignored directory.
    use_ignore_rules = target.is_dir() and not _is_ignored_by_git(directory)
    search_root = (use_ignore_rules and find_checkout_root(directory)) or directory
    relative_path = target.relative_to(search_root).as_posix()
    escaped = "" if relative_path == "." else re.sub(r"([\\*?\[])", r"\\\1", relative_path) + "/"
    globs = _expand_globs(args.glob) if args.glob and target.is_dir() else []
    return search_root, [
        *("git", *SAFE_GIT_OPTIONS, "grep", "--no-index", "--no-color", "--no-column", "-Inz"),
        "--exclude-standard" if use_ignore_rules else "--no-exclude-standard",
        "--fixed-strings" if args.literal else "--perl-regexp",
        *(["--ignore-case"] if args.ignore_case else []),
        *(f"--context={args.context}", "-e", args.pattern, "--"),
        *([f":(glob){escaped}{glob}" for glob in globs] or [f":(literal){relative_path}"]),
    ]


_PATHSPEC_MAGIC_ENV = {"GIT_LITERAL_PATHSPECS": "0"}


async def _run_grep(args: GrepArguments, workspace: Workspace) -> ToolResult:
    if artifacts.is_artifact_id(args.path):
        return await _grep_artifact(args, workspace)
    search_root, argv = await trio.to_thread.run_sync(
        _build_git_grep_command, args, _resolve_existing_path(workspace, args.path)
    )
    return await _run_search_command(
        args,
        workspace,
        search_root,
        argv,
        lambda line: _format_match(line, search_root, workspace.cwd),
    )


async def _grep_artifact(args: GrepArguments, workspace: Workspace) -> ToolResult:
    """Search an artifact through stdin, because a sandbox hides the store."""
    store = artifacts.get_store(workspace)

    def decompress_artifact() -> None:
        with store.open(args.path) as file:
            shutil.copyfileobj(file, temp_file)
        temp_file.seek(0)

    syntax = "-F" if args.literal else "-P" if sys.platform == "linux" else "-E"
    argv = ["grep", "-an", syntax, "-e", args.pattern]
    if args.ignore_case:
        argv.append("-i")
    if args.context:
        argv.append(f"-C{args.context}")
    with open_anonymous_file() as temp_file:
        await trio.to_thread.run_sync(decompress_artifact)
        return await _run_search_command(
            args, workspace, workspace.cwd, argv, _truncate_line, temp_file.fileno()
        )


async def _run_search_command(
    args: GrepArguments,
    workspace: Workspace,
    search_root: Path,
    argv: Sequence[str],
    format_line: Callable[[str], str],
    stdin: int = subprocess.DEVNULL,
) -> ToolResult:
    lines_per_match = 2 * args.context + 2 if args.context else 1  # including a separator line
    limit = args.limit * lines_per_match
    lines, stderr_tail = [b""], process.TailBuffer(2000)

    def collect_output(data: bytes) -> None:
        first_chunk, *other_chunks = data.split(b"\n")
        lines[-1] = (lines[-1] + first_chunk)[: MAX_LINE_LENGTH * 8]
        lines.extend(line[: MAX_LINE_LENGTH * 8] for line in other_chunks)
        if len(lines) > min(limit, MAX_BYTES // 4) + 1:
            cancel_scope.cancel()

    with trio.CancelScope() as cancel_scope:
        env, argv = workspace.processes.env, workspace.processes.wrap_command(argv, search_root)
        streams = {"stdin": stdin, "stderr": subprocess.PIPE}
        async with process.spawn_process(argv, cwd=search_root, env=env, **streams) as child:
            exit_status = await process.stream_until_exit(
                child, collect_output, stderr_tail, timeout=_GREP_TIMEOUT_SECONDS
            )
        if exit_status.timed_out:
            raise ToolError(f"The search took over {_GREP_TIMEOUT_SECONDS} s. Narrow it.")
        if exit_status.exit_code > 1:
            raise ToolError(stderr_tail.get_redacted_text().strip())
    matches = (format_line(line.decode(errors="replace")) for line in lines[:-1])
    return make_listing_result(matches, limit, "No matches.")


def _truncate_line(line: str) -> str:
    is_too_long = len(line) > MAX_LINE_LENGTH
    return (
        redact_excerpt(line[:MAX_LINE_LENGTH], cut_end=True) + " [line cut; use read for the rest]"
        if is_too_long
        else line.rstrip()
    )


def _format_match(line: str, search_root: Path, cwd: Path) -> str:
    if line.count("\0") < 2:
        return line
    name, line_number, text = line.split("\0", 2)
    path = search_root / name
    display_path = path.relative_to(cwd) if path.is_relative_to(cwd) else path
    return f"{display_path}:{line_number}: {_truncate_line(text)}"


def _find_files(args: FindArguments, directory: Path, workspace: Workspace) -> ToolResult:
    try:
        spec = GitIgnoreSpec.from_lines(f"/{glob}" for glob in _expand_globs(args.pattern))
    except ValueError as error:
        raise ToolError(f"`pattern` is not a valid glob: {error}") from None
    paths = walk_unignored_paths(directory, spec.match_file)
    if sandbox := workspace.processes.sandbox:
        paths = sandbox.filter_visible_paths(directory, paths)
    return make_listing_result(paths, args.limit, "No files match.")


async def _run_find(args: FindArguments, workspace: Workspace) -> ToolResult:
    directory = _resolve_existing_path(workspace, args.path)
    return await trio.to_thread.run_sync(
        _find_files, args, directory, workspace, abandon_on_cancel=True
    )


async def _run_ls(args: LsArguments, workspace: Workspace) -> ToolResult:
    return make_listing_result(
        list_directory_names(_resolve_existing_path(workspace, args.path)),
        args.limit,
        "It is empty.",
    )


GREP_TOOL = define_tool("grep", GrepArguments, _run_grep, ("read",))
FIND_TOOL = define_tool("find", FindArguments, _run_find, ("read",))
LS_TOOL = define_tool("ls", LsArguments, _run_ls, ("read",))


def _is_ignored_by_git(directory: Path) -> bool:
    try:
        git_args = ("check-ignore", "--no-index", ".")
        return bool(run_git(discover_repository(directory), *git_args, env=_PATHSPEC_MAGIC_ENV))
    except GitError:
        return False
