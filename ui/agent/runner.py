"""Run the agent in one mode, until the mode returns or a stop signal arrives."""

import argparse
import os
import signal
from collections.abc import Awaitable, Callable, Sequence
from contextlib import ExitStack, suppress
from functools import partial
from pathlib import Path

import trio

from travis.actors.agent import Agent, AgentConfig, build_agent
from travis.actors.core.model_actor import RetrySettings
from travis.actors.providers.catalog.selection import select_route
from travis.actors.sessions.log import generate_session_path
from travis.actors.types.events import Event, Listener, format_warning
from travis.error_codes import ErrorCode
from travis.errors import TravisError
from travis.paths import resolve_existing_paths
from travis.settings import Project, load_project
from travis.trust import find_trust_gated_paths
from travis.ui.agent import print_mode
from travis.ui.agent.stdin import read_piped_text
from travis.ui.cli.model_options import parse_model_choice
from travis.ui.cli.output import print_stderr
from travis.ui.sdk.agent_config import build_resource_sources, configure_tools
from travis.unconfirmed_files import list_unconfirmed_warnings
lazy from travis.actors.agent_sandbox import build_agent_sandbox
lazy from travis.ui.agent.rpc import run_rpc_mode
lazy from travis.ui.agent.trace_logs import TraceRecorder

# A mode starts `agent.tree` after it subscribes, since a resumed session may have a pending report.
ModeRunner = Callable[[Agent], Awaitable[int]]
STOP_SIGNALS = (signal.SIGINT, signal.SIGTERM, signal.SIGHUP)


def build_agent_config(
    args: argparse.Namespace, cwd: Path, session_path: Path | None, warn: Callable[[str], object]
) -> AgentConfig:
    """Return the configuration for `args`.

    The chat calls this outside trio, and again after first-run model setup.
    """
    project, choice = load_project(cwd, args.approve), parse_model_choice(args)
    if project.get_trust_decision(cwd) is None and (gated_paths := find_trust_gated_paths(cwd)):
        warn(f"Ignored {gated_paths[0]}: the project is not trusted. Run `travis234 trust` there.")
    for warning in list_unconfirmed_warnings(cwd):
        warn(warning)
    resource_paths = (args.skill, args.prompt_template, args.extension, args.theme)
    resource_sources = build_resource_sources(
        cwd, *resource_paths, discover_skills=not args.no_skills
    )
    if args.loaded:
        args.loaded.project = project
        args.loaded.load_new_files()  # the user may have trusted the project since
        while args.loaded.pending_errors:  # Report these first: a missing provider aborts startup.
            warn(args.loaded.pending_errors.pop(0))
    config = AgentConfig(
        cwd=cwd,
        project=project,
        route=select_route(choice, project, warn),
        choice=choice,
        session_path=session_path or (None if args.no_session else generate_session_path(cwd)),
        max_wait_seconds=_get_max_wait_seconds(args, project),
        sources=resource_sources,
        extensions=args.loaded,
        flags=vars(args),
        sandbox=build_agent_sandbox(project, resource_sources.extensions, choice.dotenv)
        if args.sandbox
        else None,
    )
    return configure_tools(
        config, args.tools or ([] if args.no_tools else None), args.exclude_tools
    )


def _get_max_wait_seconds(args: argparse.Namespace, project: Project) -> float:
    # An RPC client has its own retry policy, and an eval episode would wait into its timeout.
    if args.mode == "rpc" or "TRVS_EPISODE" in os.environ:
        return args.max_wait or 0
    return project.get("retry", RetrySettings, RetrySettings()).get_max_wait_seconds(args.max_wait)


def run_agent(args: argparse.Namespace, cwd: Path, session_path: Path | None) -> int:
    config = build_agent_config(args, cwd, session_path, print_stderr)
    listeners = [_print_warning, print_mode.print_step] if args.tui else [_print_warning]
    return run_mode(args, config, _select_mode(args, cwd), listeners)


def run_mode(
    args: argparse.Namespace,
    config: AgentConfig,
    mode: ModeRunner,
    listeners: Sequence[Listener] = (),
    stop_signals: Sequence[int] = STOP_SIGNALS,
) -> int:
    with ExitStack() as exit_stack:
        if args.event_trace or args.conversation_log:
            listeners = [
                *listeners,
                TraceRecorder(args.event_trace, args.conversation_log, exit_stack),
            ]
        return trio.run(
            run_until_signal, partial(_run_agent_in_mode, config, listeners, mode), stop_signals
        )


def _select_mode(args: argparse.Namespace, cwd: Path) -> ModeRunner:
    prompt_args: list[str] = args.prompt
    if args.mode == "rpc":
        if prompt_args or args.image:
            raise TravisError(ErrorCode.USAGE, "--mode rpc takes its prompts and images on stdin.")
        return run_rpc_mode
    dash_indices = [
        index for index in {0, len(prompt_args) - 1} if prompt_args and prompt_args[index] == "-"
    ]
    argument_text = " ".join(
        arg for index, arg in enumerate(prompt_args) if index not in dash_indices
    ).strip()
    image_paths = resolve_existing_paths(args.image, cwd)
    stdin_text = read_piped_text(
        is_required=bool(dash_indices) or not argument_text, warn=print_stderr
    )
    if not (argument_text or stdin_text):
        raise TravisError(ErrorCode.USAGE, "Give a prompt, or see `travis234 --help`.")
    mode = print_mode.run_json_mode if args.mode == "json" else print_mode.run_print_mode
    return partial(mode, print_mode.PromptInput(argument_text, stdin_text, image_paths))


def _print_warning(event: Event) -> None:
    if warning := format_warning(event):
        print_stderr(warning)


async def _run_agent_in_mode(
    config: AgentConfig, listeners: Sequence[Listener], mode: ModeRunner
) -> int:
    """Run `mode`, and terminate the agent's processes when it returns or raises."""
    with build_agent(config) as agent:
        for listener in listeners:
            agent.subscribe(listener)
        exit_status, is_long_running = 0, config.screen.has_ui or config.flags.get("mode") == "rpc"
        async with trio.open_nursery() as nursery:
            if is_long_running:
                nursery.start_soon(_cancel_on_exit_request, agent, nursery.cancel_scope)
            exit_status = await mode(agent)
            nursery.cancel_scope.cancel()
        return exit_status


async def _cancel_on_exit_request(agent: Agent, scope: trio.CancelScope) -> None:
    await agent.exit_requested.wait()
    with suppress(TravisError):  # the last turn's caller has already received this error
        await agent.wait_until_idle()
    scope.cancel()


async def run_until_signal(
    operation: Callable[[], Awaitable[int]], stop_signals: Sequence[int]
) -> int:
    """Return the exit status of `operation`, or 128 plus the signal that cancelled it."""
    exit_status = 0

    async def stop_on_signal() -> None:
        nonlocal exit_status
        exit_status = 128 + await anext(signals)
        nursery.cancel_scope.cancel()

    with trio.open_signal_receiver(*stop_signals) as signals:
        async with trio.open_nursery() as nursery:
            nursery.start_soon(stop_on_signal)
            exit_status = await operation()
            nursery.cancel_scope.cancel()
    return exit_status
