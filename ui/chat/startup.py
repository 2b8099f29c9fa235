"""Start the chat: theme, session selection, trust, first-run model setup, then the agent."""

import argparse
import termios
from collections.abc import Awaitable, Callable
from functools import partial
from pathlib import Path

import msgspec
import trio

from travis import __version__
from travis.actors.agent import Agent, AgentConfig
from travis.actors.providers.catalog.selection import NoModelConfigured
from travis.errors import TravisError
from travis.paths import resolve_existing_paths
from travis.settings import load_project
from travis.trust import find_trust_gated_paths
from travis.ui.agent.runner import build_agent_config, run_mode, run_until_signal
from travis.ui.chat import first_run
from travis.ui.chat.base_screen import ChatScreen
from travis.ui.chat.controller import ChatController, ControlledScreen
from travis.ui.terminal.themes import load_configured_theme, load_themes


class _StartupAborted(Exception):
    """The user exited, or a signal arrived, during startup. `args[0]` is the exit status."""


def open_chat(
    screen: ControlledScreen, args: argparse.Namespace, cwd: Path, session_path: Path | None
) -> int:
    theme_paths = resolve_existing_paths(args.theme, cwd)
    resolve_existing_paths(args.image, cwd)
    project = load_project(cwd, args.approve)
    screen.apply_theme(load_configured_theme(project, theme_paths, screen.warn))
    screen.transcript.append_rows(
        [(("accent bold", "Travis"), ("dim", f" {__version__} · /help · /keys"))]
    )
    try:
        if args.resume and not (
            session_path := _run_startup_dialog(screen, first_run.pick_session, cwd)
        ):
            return 0
        if (
            screen.has_ui
            and project.get_trust_decision(cwd) is None
            and find_trust_gated_paths(cwd)
        ):
            args.approve = _run_startup_dialog(screen, first_run.ask_trust, cwd)
            if (project := load_project(cwd, args.approve)).trusted:
                screen.apply_theme(load_configured_theme(project, theme_paths, screen.warn))
        config, is_new_model = _build_config_with_setup(screen, args, cwd, session_path)
    except _StartupAborted as aborted:
        return int(aborted.args[0])
    chats: list[ChatController] = []

    def on_chat_start(chat: ChatController) -> None:
        if is_new_model:
            model_check = partial(first_run.check_model, screen, chat.agent)
            chat.enqueue_job(model_check, "checking the model", blocks_next=False)
        mentions = [f'@"{path}" ' for path in args.image]
        if args.prompt:
            chat.submit(" ".join([*args.prompt, *mentions]))
        elif mentions:
            screen.set_editor_text("".join(mentions))

    async def run_chat_mode(agent: Agent) -> int:
        screen.get_themes = lambda: load_themes(config.project, agent.resources.theme_paths)
        chats.append(ChatController(agent, screen))
        return await screen.serve(partial(chats[0].run, on_chat_start))

    config = msgspec.structs.replace(config, screen=screen)
    exit_status = run_mode(args, config, run_chat_mode, stop_signals=screen.stop_signals)
    if (
        chats
        and (session_state := chats[0].agent.session_state).log.path
        and session_state.messages
    ):
        screen.notify(f"To resume: travis234 --session {session_state.log.id[:8]}")
        screen.flush()
    return exit_status


def _build_config_with_setup(
    screen: ChatScreen, args: argparse.Namespace, cwd: Path, session_path: Path | None
) -> tuple[AgentConfig, bool]:
    """Return the agent configuration, and whether first-run model setup ran."""
    has_run_setup = False
    while True:
        try:
            return build_agent_config(args, cwd, session_path, screen.warn), has_run_setup
        except TravisError as error:
            if not (
                isinstance(error, NoModelConfigured)
                and screen.has_ui
                and _run_startup_dialog(screen, first_run.add_model, args)
            ):
                screen.flush()
                raise
            has_run_setup = True


def _run_startup_dialog[T](
    screen: ChatScreen, dialog: Callable[..., Awaitable[T]], argument: object
) -> T:
    results: list[T] = []

    async def run_dialog() -> None:
        results.append(await dialog(screen, argument))

    if screen.has_ui:
        termios.tcflush(0, termios.TCIFLUSH)  # type-ahead must not answer the dialog
    exit_status = trio.run(run_until_signal, partial(screen.serve, run_dialog), screen.stop_signals)
    if not results:
        raise _StartupAborted(exit_status)
    return results[0]
