"""Score candidates that other programs send, over ORS or MCP.

    trvs serve my-package --ors --output episodes
    trvs serve mined/packages/* --ors --mcp --port 0 --output episodes
    trvs serve my-package --mcp --stdio --output episodes

Clients can fetch a task's subject, but never its hidden tests. Any address but a loopback one
needs --allow-remote and a token in TRVS_SERVE_TOKEN. Ctrl-C stops the server.
"""

import argparse
import os
from collections.abc import Iterator
from contextlib import ExitStack
from pathlib import Path

import trio

from travis.error_codes import ErrorCode
from travis.errors import TravisError, unwrap_exception_group
from travis.supervisor.sandbox import bubblewrap
from travis.text import format_count
from travis.traaviis.bundles import open_package_directory
from travis.traaviis.refusal import Refusal
from travis.traaviis.refusal_codes import RefusalCode
from travis.traaviis.scoring.task_service import HostedTask, load_hosted_tasks, open_task_service
from travis.traaviis.sessions import EpisodeOptions
from travis.ui.cli.output import print_stderr
from travis.ui.cli.task_options import make_int_parser
from travis.ui.servers.http_server import (
    PROTOCOL_PATHS,
    TOKEN_VARIABLE,
    ListenAddress,
    serve_http,
    validate_listen_address,
)
from travis.ui.trvs.shared.agent_options import (
    add_agent_options,
    parse_agent_options,
    run_interruptibly,
)
from travis.ui.trvs.shared.output import print_table
lazy from travis.ui.servers.eval_mcp import create_eval_server
lazy from travis.ui.servers.mcp_base import serve_stdio


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("packages", nargs="+", type=Path, metavar="PACKAGE", help="a directory, or an archive")
    add("--ors", action="store_true", help="serve ORS, at /ors/v1")
    add("--mcp", action="store_true", help="serve MCP, at /mcp")
    add("--stdio", action="store_true", help="serve MCP on stdin and stdout, and open no port")
    add("--split", metavar="NAME", help="serve only these tasks; default: all")
    add("--output", type=Path, metavar="DIR", help="save each episode in this directory")
    add("--host", default="127.0.0.1", help="the address to listen on (127.0.0.1)")
    add("--port", type=make_int_parser(0, 65535), default=8080, help="(8080); 0 picks a free one")
    add("--allow-remote", action="store_true", help="permit an address that is not loopback")
    cpu_count = os.process_cpu_count() or 1
    add(
        "--jobs",
        type=make_int_parser(1, 1024),
        default=cpu_count,
        metavar="N",
        help="candidates scored concurrently",
    )
    add_agent_options(parser)


def run_command(args: argparse.Namespace) -> int:
    if not (args.ors or args.mcp) or (args.stdio and args.ors):
        raise TravisError(
            ErrorCode.USAGE, "Pass --ors, --mcp or both. --stdio works only with --mcp alone."
        )
    if args.env or args.home:
        raise TravisError(
            ErrorCode.USAGE, "A server runs no agent, so --env and --home cannot apply."
        )
    token = os.environ.get(TOKEN_VARIABLE)
    address = (
        None
        if args.stdio
        else validate_listen_address(args.host, args.port, token, args.allow_remote)
    )
    if args.output is None:
        raise Refusal(
            RefusalCode.ORS_OUTPUT_REQUIRED, "Every episode is saved, so --output DIR is required."
        )
    options = parse_agent_options(args)
    if options.sandbox and (sandbox_error := bubblewrap.get_unavailable_reason()):
        message = f"Clients send code that is run here, but {sandbox_error}."
        raise Refusal(
            RefusalCode.SANDBOX_UNAVAILABLE, f"{message} If you trust them, pass --no-sandbox."
        )
    with ExitStack() as stack:
        package_paths = [
            stack.enter_context(open_package_directory(package)) for package in args.packages
        ]
        hosted_tasks: dict[str, HostedTask] = {}
        for package, package_path in zip(args.packages, package_paths, strict=True):
            hosted_tasks |= load_hosted_tasks(package_path, package.resolve().name, args.split)
        try:
            run_interruptibly(_serve_tasks, args, hosted_tasks, options, address)
        except BaseException as exception:
            if not isinstance(unwrap_exception_group(exception), KeyboardInterrupt):
                raise
    return 0


async def _serve_tasks(
    args: argparse.Namespace,
    hosted_tasks: dict[str, HostedTask],
    options: EpisodeOptions,
    address: ListenAddress | None,
) -> None:
    async with open_task_service(hosted_tasks, args.output, options, args.jobs) as service:
        for warning in _list_security_warnings(hosted_tasks, options):
            print_stderr(warning)
        if address is None:
            await serve_stdio(create_eval_server(service))
            return
        protocols = [name for name in PROTOCOL_PATHS if getattr(args, name)]
        async with trio.open_nursery() as nursery:
            url = await nursery.start(serve_http, service, address, protocols)
            rows = [
                ("serving", format_count(len(hosted_tasks), "task")),
                ("episodes", args.output.absolute()),
                ("access", "by token" if address.token else "anyone on this machine"),
                *(("listening", f"{url}{PROTOCOL_PATHS[name]}") for name in protocols),
            ]
            print_table(rows)


def _list_security_warnings(
    hosted_tasks: dict[str, HostedTask], options: EpisodeOptions
) -> Iterator[str]:
    if not options.sandbox:
        yield "There is no sandbox: the code that clients send runs with your privileges."
        return
    for task, _, name in hosted_tasks.values():
        if (
            task.hidden_tests
            and task.document["test_plan"]["run_policy"].get("network") == "unrestricted"
        ):
            yield f"The tests of {name} have network access, so a candidate could leak them."
