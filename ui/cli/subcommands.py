"""Discover and load subcommands. Each is a module with `add_arguments` and `run_command`."""

import argparse
import importlib
import os
from collections.abc import Callable, Sequence
from contextlib import suppress
from functools import partial
from pathlib import Path
from types import ModuleType

from travis.errors import TravisError
from travis.ui.cli.output import convert_expected_error, print_json_error
lazy from travis.error_codes import ErrorCode

_DEFAULT_COLUMN_COUNT = 80


def find_subcommands(package: ModuleType) -> dict[str, Path]:
    """Return the file of each command in `package`. None is imported, to keep start-up fast."""
    package_directory = Path(package.__path__[0])
    file_names = (
        n for n in sorted(os.listdir(package_directory)) if n.endswith(".py") and n[0].isalpha()
    )
    return {name[:-3].replace("_", "-"): package_directory / name for name in file_names}


def format_summaries(package: ModuleType) -> str:
    commands = find_subcommands(package)
    width = max(map(len, commands), default=0)
    summaries = {
        name: path.read_text("utf-8").partition("\n")[0].strip('"')
        for name, path in commands.items()
    }
    return "\n".join(f"  {name:<{width}}  {summary}" for name, summary in summaries.items())


def _get_help_width() -> int:
    """Return argparse's default width. argparse would import shutil and three codecs for it."""
    with suppress(ValueError):
        if (column_count := int(os.environ.get("COLUMNS", ""))) > 0:
            return column_count - 2
    with suppress(OSError):
        return (os.get_terminal_size().columns or _DEFAULT_COLUMN_COUNT) - 2
    return _DEFAULT_COLUMN_COUNT - 2


def create_parser(
    program: str,
    description: str | None,
    parser_class: type[argparse.ArgumentParser] = argparse.ArgumentParser,
    add_help: bool = True,
) -> argparse.ArgumentParser:
    return parser_class(
        prog=program,
        description=description,
        formatter_class=partial(argparse.RawDescriptionHelpFormatter, width=_get_help_width()),
        add_help=add_help,
        allow_abbrev=False,
        color=False,  # importing argparse's colour support doubles the start-up time
    )


def load_subcommand(
    program: str, package: ModuleType, name: str
) -> tuple[argparse.ArgumentParser, Callable[[argparse.Namespace], int]]:
    module = importlib.import_module(f"{package.__name__}.{name.replace('-', '_')}")
    parser = create_parser(f"{program} {name}", module.__doc__)
    module.add_arguments(parser)
    return parser, module.run_command


def run_subcommand(program: str, package: ModuleType, argv: Sequence[str]) -> int:
    """Run the command `argv[0]`. With `--json`, also print an expected error as JSON on stdout."""
    parser, run_command = load_subcommand(program, package, argv[0])
    parser.exit_on_error = False
    try:
        args = parser.parse_args(argv[1:])
    except argparse.ArgumentError as usage_error:
        if "--json" in argv and parser.get_default("json") is not None:
            print_json_error(TravisError(ErrorCode.USAGE, str(usage_error)))
        parser.error(str(usage_error))
    try:
        return run_command(args)
    except Exception as exception:
        if getattr(args, "json", False) and (error := convert_expected_error(exception)):
            print_json_error(error)
        raise
