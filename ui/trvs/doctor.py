"""Show the tools that this machine has for packing, running and sandboxing.

Prints the WRL engine, git's version, and the sandbox or the reason that it is unavailable.

    trvs doctor
    trvs doctor --json
"""

import argparse

import travis
from travis.git import run_git
from travis.supervisor.sandbox import bubblewrap
from travis.traaviis.wrl.compiler import get_engine_info
from travis.ui.trvs.shared.output import add_json_option, print_result


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_json_option(parser)


def run_command(args: argparse.Namespace) -> int:
    sandbox_error = bubblewrap.get_unavailable_reason()
    system_info = {
        "traaviis": travis.__version__,
        **get_engine_info(),
        "git": run_git("/", "version").removeprefix("git version "),
        "sandbox": f"none: {sandbox_error}" if sandbox_error else "bubblewrap",
        "overlays": not sandbox_error and bubblewrap.has_overlays(),
    }
    print_result(args, system_info, system_info.items())
    return 0
