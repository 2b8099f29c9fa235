"""The commands `/export`, `/copy` and `/share`."""

import os
import shutil
import subprocess
from pathlib import Path

import trio

from travis.actors.agent import Agent
from travis.actors.commands.command import Command, CommandResult, unquote_path
from travis.actors.types.messages import AssistantMessage, extract_text
from travis.error_codes import ErrorCode
from travis.errors import TravisError
from travis.supervisor import process
from travis.text import format_count, truncate_to_line
lazy from travis.actors.sessions.export import export_session, render_session_html

# Each command is paired with an environment variable that must be set for it to work.
_CLIPBOARD_COMMANDS = (
    (["pbcopy"], "PATH"),
    (["wl-copy"], "WAYLAND_DISPLAY"),
    (["xclip", "-selection", "clipboard"], "DISPLAY"),
    (["xsel", "--clipboard", "--input"], "DISPLAY"),
    (["clip.exe"], "PATH"),
    (["tmux", "load-buffer", "-w", "-"], "TMUX"),
)


async def _handle_export(agent: Agent, name: str) -> CommandResult:
    path = export_session(agent.session_state.log, agent.config.cwd, unquote_path(name))
    return CommandResult(f"Exported to: {path}", str(path))


async def _handle_copy(agent: Agent, arguments: str) -> CommandResult:
    replies = (m for m in reversed(agent.session_state.messages) if isinstance(m, AssistantMessage))
    if not (text := next(filter(None, (extract_text(reply.content) for reply in replies)), "")):
        raise TravisError(ErrorCode.NOT_FOUND, "There is no reply to copy.")
    for argv, variable in _CLIPBOARD_COMMANDS:
        if os.environ.get(variable) and shutil.which(argv[0]):
            # Not `run_process`, which would kill the child that keeps owning the selection.
            with trio.move_on_after(10):
                devnull = subprocess.DEVNULL
                completed_process = await trio.run_process(
                    argv, stdin=text.encode(), stdout=devnull, stderr=devnull, check=False
                )
                if completed_process.returncode == 0:
                    return CommandResult(f"Copied {format_count(len(text), 'character')}.", text)
    raise TravisError(
        ErrorCode.UNAVAILABLE, "No clipboard command succeeded. Install wl-copy, xclip or xsel."
    )


async def _handle_share(agent: Agent, arguments: str) -> CommandResult:
    config = agent.config
    if config.choice.offline:
        raise TravisError(
            ErrorCode.OFFLINE, "/share uploads the session, which --offline does not allow."
        )
    if not shutil.which("gh"):
        raise TravisError(
            ErrorCode.UNAVAILABLE, "/share needs GitHub's `gh`. /export writes a file."
        )
    stdout_tail, stderr_tail = process.TailBuffer(4096), process.TailBuffer(4096)
    exit_status = await process.run_process(
        ["gh", "gist", "create", "--filename", "session.html", "-"],
        cwd=Path.home(),
        env=config.env,
        stdout=stdout_tail,
        stderr=stderr_tail,
        stdin=render_session_html(agent.session_state.log, include_all=False).encode(),
        timeout=120,
    )
    if exit_status.exit_code or not (url := stdout_tail.get_text().strip()):
        raise TravisError(
            ErrorCode.UNAVAILABLE,
            f"`gh gist create` failed: {truncate_to_line(stderr_tail.get_redacted_text(), 300)}",
        )
    if viewer_url := config.env.get("TRAVIS234_SHARE_VIEWER_URL"):
        url = f"{viewer_url}#{url.rpartition('/')[2]}"
    return CommandResult(f"Shared as a secret gist. Anyone with this link can read it: {url}", url)


EXPORT_COMMANDS: tuple[Command, ...] = (
    Command(
        "export", "[PATH]", "Write the session as HTML, or its branch as .jsonl", _handle_export
    ),
    Command("copy", "", "Copy the last reply to the clipboard", _handle_copy),
    Command("share", "", "Upload the active branch as a secret GitHub gist", _handle_share),
)
