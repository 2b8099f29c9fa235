"""`travis234 [PROMPT]`: select a mode from the parsed flags.

Flags that need no agent are handled before trio is imported.
"""

import argparse
import os
from contextlib import suppress
from pathlib import Path

from travis.actors.extensions.startup import preload_extensions
from travis.error_codes import ErrorCode
from travis.errors import TravisError
from travis.paths import resolve_existing_paths
from travis.settings import load_project
from travis.ui.agent.flags import add_extension_flag
from travis.ui.cli.model_options import parse_model_choice
from travis.ui.cli.output import print_stderr, print_stdout
from travis.unconfirmed_files import close_sandbox_sessions
lazy from travis.actors.providers.catalog.registry import list_providers
lazy from travis.actors.providers.catalog.selection import list_models
lazy from travis.actors.sessions.export import export_session
lazy from travis.actors.sessions.index import (
    find_latest_session,
    find_session,
    list_sessions,
    read_session_cwd,
)
lazy from travis.actors.sessions.log import read_session_log
lazy from travis.ui.agent.runner import run_agent
lazy from travis.ui.chat.main import run_chat


def run_agent_command(
    parser: argparse.ArgumentParser,
    argv: list[str],
    args: argparse.Namespace,
    unknown_args: list[str],
) -> int:
    cwd = Path(os.path.expanduser(args.cwd or ".")).resolve()
    if args.help:
        with suppress(TravisError, OSError):  # --help must work with a broken configuration
            _load_extensions_and_reparse(parser, argv, args, cwd, should_reparse=False)
        parser.print_help()
        return 0
    if not cwd.is_dir():
        print_stderr(f"travis234: the workspace {cwd} is not a directory.")
        return 1
    if args.export:
        return _export_session(parser.parse_intermixed_args(argv), cwd)
    cwd, session_path = _resolve_session(args, cwd)
    args = _load_extensions_and_reparse(parser, argv, args, cwd, should_reparse=bool(unknown_args))
    if args.list_providers or args.list_models or args.verbose_models:
        _print_extension_errors(args)
        return _list_models(args, cwd)
    is_interactive = _should_start_chat(args)
    if args.resume and (args.prompt or not is_interactive):
        return _list_sessions(args, cwd)
    try:
        if is_interactive:
            return run_chat(args, cwd, session_path)
        return run_agent(args, cwd, session_path)
    finally:
        if args.sandbox:
            close_sandbox_sessions([os.getpid()])


def _resolve_session(args: argparse.Namespace, cwd: Path) -> tuple[Path, Path | None]:
    """Return the workspace, and the path of the session to resume, if any."""
    if not args.latest and args.session is None:
        return cwd, None
    session_path = find_latest_session(cwd) if args.latest else find_session(args.session, cwd)
    session_workspace = read_session_cwd(session_path)
    if not (args.cwd or session_workspace.is_dir()):
        raise TravisError(
            ErrorCode.USAGE,
            f"The session's workspace {session_workspace} does not exist. Pass --cwd DIR.",
        )
    return cwd if args.cwd else session_workspace.resolve(), session_path


def _load_extensions_and_reparse(
    parser: argparse.ArgumentParser,
    argv: list[str],
    args: argparse.Namespace,
    cwd: Path,
    should_reparse: bool,
) -> argparse.Namespace:
    """Load the extensions, and parse `argv` again with their flags added."""
    project = load_project(cwd, args.approve)
    args.loaded = loaded_extensions = preload_extensions(
        project, resolve_existing_paths(args.extension, cwd), args.mode
    )
    flags, group = (
        list(loaded_extensions.iter_registrations("flag")) if loaded_extensions else [],
        None,
    )
    for flag in flags:
        try:
            group = group or parser.add_argument_group("extensions")
            add_extension_flag(group, flag.name, flag.value)
        except argparse.ArgumentError:
            conflict_message = (
                f"The extension {flag.owner.path} cannot add --{flag.name}: it already exists."
            )
            flag.owner.manager.report_error(conflict_message)
    if should_reparse or args.help:
        _print_extension_errors(args)  # a load error may explain an unknown flag
    if (should_reparse or flags) and not args.help:
        args = parser.parse_intermixed_args(argv)
    if loaded_extensions:
        loaded_extensions.flag_values = {
            name[2:]: value for name, value in vars(args).items() if name.startswith("--")
        }
    args.loaded, args.approve = loaded_extensions, project.trust_override
    return args


def _print_extension_errors(args: argparse.Namespace) -> None:
    while args.loaded and args.loaded.pending_errors:
        print_stderr(args.loaded.pending_errors.pop(0))


def _should_start_chat(args: argparse.Namespace) -> bool:
    if args.mode or (args.prompt and not args.plain):
        return bool(args.mode == "interactive")
    return args.plain or (os.isatty(0) and os.isatty(1))


def _export_session(args: argparse.Namespace, cwd: Path) -> int:
    if len(args.prompt) > 1:
        raise TravisError(ErrorCode.USAGE, "Use --export SESSION [OUT].")
    try:
        path = export_session(read_session_log(find_session(args.export, cwd)), cwd, *args.prompt)
    except (TravisError, OSError) as error:
        print_stderr(f"travis234: {error}")
        return 1
    print_stdout(f"Exported to: {path}")
    return 0


def _list_models(args: argparse.Namespace, cwd: Path) -> int:
    if args.list_providers:
        print_stdout("\n".join(list_providers()))
        return 0
    query_args = (parse_model_choice(args), load_project(cwd, args.approve), " ".join(args.prompt))
    for model in list_models(*query_args) or list_models(*query_args, include_unconfigured=True):
        limits = f" context={model.context_window} max_tokens={model.max_tokens}"
        limits += f" reasoning={str(model.reasoning).lower()} input={','.join(model.input)}"
        print_stdout(model.label + limits if args.verbose_models else model.label)
    return 0


def _list_sessions(args: argparse.Namespace, cwd: Path) -> int:
    if args.prompt or args.mode not in (None, "interactive"):
        raise TravisError(ErrorCode.USAGE, "-r takes no prompt or mode. Use -c, or --session ID.")
    if not (sessions := list_sessions(cwd)):
        raise TravisError(ErrorCode.NOT_FOUND, f"There are no saved sessions in {cwd}.")
    print_stdout("\n".join(session_summary.format_summary() for session_summary in sessions))
    print_stderr('To resume one: travis234 --session ID "PROMPT"')
    return 0
