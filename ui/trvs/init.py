"""Start an environment from a template or a repository, or mine many from its history.

    trvs init --template residency-repair my-env
    trvs init --from-repo . --test "pytest -q" --objective "Fix the parser." my-env
    trvs init --from-repo . --fix HEAD~3 --test "pytest -q" --objective "..." my-env
    trvs init --from-history . --limit 20 ../mined
    trvs init --from-swebench rows.jsonl --repo clone --test "pytest -q {tests}" imported

From a repository, the reward is 1 when the failing tests pass and the rest still do.
Without --test or --setup, the project's own commands are detected from its manifests.
With --fix, the subject is that commit's parent, and the commit's tests are hidden tests.
The last two write DIR/environments and DIR/packages. Run the same command again to resume.
"""

import argparse
import os
import shlex
from pathlib import Path

from travis.error_codes import ErrorCode
from travis.errors import TravisError
from travis.text import format_count
from travis.traaviis.authoring.scaffolds import write_scaffold
from travis.traaviis.authoring.templates import TEMPLATES
from travis.traaviis.storage.temp_directories import create_temporary_directory
from travis.ui.cli.output import print_stderr
from travis.ui.trvs.shared.agent_options import parse_sandbox_options, run_interruptibly
from travis.ui.trvs.shared.output import print_result, summarize_value
from travis.ui.trvs.shared.task_options import (
    add_task_options,
    apply_task_options,
    create_task,
    suggest_pack_command,
)
lazy from travis.traaviis.authoring import commit_mining, suite_builder, swebench
lazy from travis.traaviis.from_repo import TaskRequest

_COMMON_OPTIONS = ("test", "setup", "timeout", "test_timeout", "test_network")
# (required options, optional options) by source.
_OPTIONS_BY_SOURCE = {
    "template": ((), ()),
    "from_repo": (("objective",), (*_COMMON_OPTIONS, "fix")),
    "from_history": ((), (*_COMMON_OPTIONS, "limit", "jobs", "commits", "scan")),
    "from_swebench": (("test", "repo"), (*_COMMON_OPTIONS, "limit", "jobs")),
}


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("directory", nargs="?", type=Path, metavar="DIR", help="a new or empty directory")
    add_source = parser.add_mutually_exclusive_group(required=True).add_argument
    add_source("--list", action="store_true", help="list the templates")
    add_source("--template", choices=TEMPLATES)
    add_source("--from-repo", type=Path, metavar="REPO", help="take its tracked files")
    add_source("--from-history", type=Path, metavar="REPO", help="mine its commits")
    add_source("--from-swebench", type=Path, metavar="FILE", help="import SWE-bench's JSONL rows")
    add("--fix", metavar="REV", help="the commit that solves the task")
    add("--repo", type=Path, help="a clone that has the rows' base commits")
    add("--commits", metavar="REVS", help="the revision or range to mine (HEAD)")
    add("--scan", type=positive_int, metavar="N", help="scan this many commits (1000)")
    add("--limit", type=positive_int, metavar="N", help="stop at this many tasks (20; rows: all)")
    add("--jobs", type=positive_int, metavar="N", help="concurrent tasks (the CPU count)")
    add_task_options(parser)


def positive_int(text: str) -> int:
    """Parse `text`. argparse shows this function's name in its error message."""
    if not 0 < int(text) < 10**9:
        raise ValueError(text)
    return int(text)


def run_command(args: argparse.Namespace) -> int:
    if args.list:
        template_listing = {
            name: {"substrate_profile": template.profile, "description": template.description}
            for name, template in TEMPLATES.items()
        }
        rows = [(name, *entry.values()) for name, entry in template_listing.items()]
        print_result(args, template_listing, rows)
        return 0
    if args.directory is None:
        raise TravisError(ErrorCode.USAGE, "Pass DIR, the directory to create.")
    _validate_options(args)
    if args.template:
        return _init_from_template(args)
    return _init_from_repository(args) if args.from_repo else _init_suite(args)


def _validate_options(args: argparse.Namespace) -> None:
    def format_flags(names: list[str]) -> str:
        return " and ".join(f"--{name.replace('_', '-')}" for name in names)

    source = next(name for name in _OPTIONS_BY_SOURCE if getattr(args, name))
    required_options, allowed_options = _OPTIONS_BY_SOURCE[source]
    all_options = {
        name for groups in _OPTIONS_BY_SOURCE.values() for group in groups for name in group
    }
    provided_options = {name for name in all_options if str(getattr(args, name) or "").strip()}
    if missing_options := [name for name in required_options if name not in provided_options]:
        raise TravisError(
            ErrorCode.USAGE, f"{format_flags([source])} needs {format_flags(missing_options)}."
        )
    if unexpected_options := sorted(provided_options.difference(required_options, allowed_options)):
        raise TravisError(
            ErrorCode.USAGE,
            f"{format_flags([source])} does not take {format_flags(unexpected_options)}.",
        )


def _init_from_template(args: argparse.Namespace) -> int:
    profile, _, files = TEMPLATES[args.template]
    write_scaffold(files, args.directory)
    report = {
        "template": args.template,
        "substrate_profile": profile,
        "directory": str(args.directory.absolute()),
        "files": sorted(files),
        "identity": "unresolved",
    }
    rows = [
        ("template", args.template),
        ("substrate", profile),
        ("files", summarize_value(sorted(files))),
    ]
    print_result(args, report, [*rows, suggest_pack_command(args.directory)])
    return 0


def _init_from_repository(args: argparse.Namespace) -> int:
    request = TaskRequest(args.from_repo, args.test, args.objective, args.fix)
    return create_task(apply_task_options(request, args), args.directory, args)


def _init_suite(args: argparse.Namespace) -> int:
    repository = (args.from_history or args.repo).resolve()
    settings = apply_task_options(
        TaskRequest(repository, args.test, "", name=repository.name), args
    )
    # Tests that share a network could bind the same ports, and fail nondeterministically.
    jobs = args.jobs or (1 if args.no_sandbox or args.test_network else os.process_cpu_count() or 1)
    with create_temporary_directory("import") as temp_directory:
        if args.from_history:
            sources = commit_mining.mine_commits(
                settings, args.commits or "HEAD", args.scan or 1000
            )
        else:
            rows = swebench.read_rows(args.from_swebench)
            sources = swebench.build_task_sources(rows, settings, temp_directory, print_stderr)
        limit = args.limit or (20 if args.from_history else None)
        options = parse_sandbox_options(args)
        report = run_interruptibly(
            suite_builder.build_suite, sources, settings, args.directory, options, limit, jobs
        )
    index_path = args.directory / suite_builder.SUITE_INDEX_FILE
    summary = [
        ("made", format_count(len(report["tasks"]), "task")),
        ("skipped", f"{len(report['skipped']):,}; {index_path} lists the reasons"),
        ("next", f"trvs eval {shlex.quote(str(args.directory / 'packages'))}/* -- AGENT"),
    ]
    print_result(args, report, summary)
    return 0
