"""trvs: author, pack and score content-addressed environments for coding agents."""

import sys
from collections.abc import Sequence
from typing import NoReturn

import travis
from travis.error_codes import ErrorCode
from travis.errors import TravisError, unwrap_exception_group
from travis.ui.cli import subcommands
from travis.ui.cli.output import print_stdout, run_and_exit
lazy from travis.ui.trvs.shared.output import report_error


def main() -> NoReturn:
    run_and_exit("trvs", lambda: run_command_line(sys.argv[1:]))


def run_command_line(argv: Sequence[str]) -> int:
    package = sys.modules[__name__]
    if not argv or argv[0] in ("-h", "--help"):
        print_stdout(
            f"usage: trvs COMMAND [--help]\n\n{__doc__}\n\n{subcommands.format_summaries(package)}"
        )
        return 0
    if argv[0] == "--version":
        print_stdout(f"traaviis {travis.__version__}")
        return 0
    if argv[0] not in subcommands.find_subcommands(package):
        is_execution_command = argv[0] in ("run", "verify", "replay", "diff")
        cause = (
            "executes a world, which trvs does not do"
            if is_execution_command
            else "is not a command"
        )
        raise TravisError(ErrorCode.USAGE, f"{argv[0]!r} {cause}. See trvs --help.")
    parser, run_command = subcommands.load_subcommand("trvs", package, argv[0])
    # The arguments after `--` are the agent's command, and are not parsed as options.
    separator_index = (
        argv.index("--") if "--" in argv and parser.get_default("agent") is not None else len(argv)
    )
    args = parser.parse_args(argv[1:separator_index])
    if argv[separator_index + 1 :]:
        args.agent = list(argv[separator_index + 1 :])
    try:
        return run_command(args)
    except (TravisError, BaseExceptionGroup) as exception:
        if isinstance(error := unwrap_exception_group(exception), TravisError):
            return report_error(error)
        raise
