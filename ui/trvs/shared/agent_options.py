"""The options of the commands that run an agent or a task's tests."""

import argparse
import os
import signal
from collections.abc import AsyncIterator, Awaitable, Callable
from pathlib import Path

lazy import trio

from travis.error_codes import ErrorCode
from travis.errors import TravisError, unwrap_exception_group
from travis.traaviis.execution.command_runner import parse_env_options
from travis.traaviis.refusal import Refusal
from travis.traaviis.refusal_codes import RefusalCode
from travis.traaviis.sessions import EpisodeOptions
from travis.traaviis.storage.canonical_json import Document, read_document
from travis.ui.cli.output import print_stderr


def add_sandbox_options(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("--no-sandbox", action="store_true", help="run commands without the sandbox")
    add("--show", action="append", default=[], metavar="PATH", help="let commands read PATH too")


def add_agent_options(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("--env", action="append", default=[], metavar="NAME[=VALUE]", help="pass a variable")
    add("--home", type=Path, metavar="DIR", help="start the agent's HOME as a copy of DIR")
    add("--platform", default="unknown", metavar="LABEL", help="to record, as linux-x86_64")
    add("--toolchain", type=Path, metavar="FILE", help="JSON to record as the toolchain")
    add_sandbox_options(parser)


def parse_sandbox_options(args: argparse.Namespace) -> EpisodeOptions:
    for path in args.show:
        if not os.path.exists(path):
            raise TravisError(ErrorCode.USAGE, f"--show {path}: no such file or directory.")
    readable_paths = tuple(map(os.path.abspath, args.show))
    return EpisodeOptions(
        sandbox=not args.no_sandbox, readable_paths=readable_paths, report_progress=print_stderr
    )


def parse_agent_options(args: argparse.Namespace) -> EpisodeOptions:
    if args.home and not args.home.is_dir():
        raise TravisError(ErrorCode.USAGE, f"--home {args.home}: no such directory.")
    return parse_sandbox_options(args)._replace(
        platform=args.platform,
        toolchain=read_toolchain(args),
        agent_variables=parse_env_options(args.env),
        home=args.home,
        hidden_paths=(str(args.output.absolute()),) if args.output else (),
    )


def read_toolchain(args: argparse.Namespace) -> Document | None:
    if not args.toolchain:
        return None
    file = args.toolchain.resolve()
    toolchain = read_document(file.parent, file.name, RefusalCode.TOOLCHAIN_MALFORMED)
    if toolchain and not toolchain.keys() & {"profile", "resolved"}:
        raise Refusal(
            RefusalCode.TOOLCHAIN_MALFORMED, f'{file} has neither "profile" nor "resolved".'
        )
    return {"profile": toolchain.get("profile"), "resolved": toolchain.get("resolved") or {}}


def run_interruptibly[T](async_function: Callable[..., Awaitable[T]], *args: object) -> T:
    """Return `async_function(*args)`, run under trio. SIGTERM and SIGHUP act as Ctrl-C."""

    async def raise_on_signal(signals: AsyncIterator[int]) -> None:
        async for _ in signals:
            raise KeyboardInterrupt

    async def run_with_signal_handler() -> T:
        handled_signals = [signal.SIGTERM]
        if signal.getsignal(signal.SIGHUP) != signal.SIG_IGN:  # under nohup, it stays ignored
            handled_signals.append(signal.SIGHUP)
        with trio.open_signal_receiver(*handled_signals) as signals:
            async with trio.open_nursery() as nursery:
                nursery.start_soon(raise_on_signal, signals)
                result = await async_function(*args)
                nursery.cancel_scope.cancel()
        return result

    try:
        return trio.run(run_with_signal_handler)
    except BaseExceptionGroup as exception_group:
        if isinstance(error := unwrap_exception_group(exception_group), TravisError):
            raise error from None
        raise
