"""Check the docs and the commands' help text against the code."""

import itertools
import json
import re
import runpy
import shlex
import subprocess

import msgspec
import pytest

from support import REPOSITORY_ROOT, run_cli
from travis.ui import commands, trvs
from travis.ui.agent.flags import build_agent_parser
from travis.ui.cli import subcommands
from travis.workers.config import OrchestrationSettings
from travis.workers.tasks.spec import parse_plan

PAGES = [REPOSITORY_ROOT / "README.md", *sorted(REPOSITORY_ROOT.glob("docs/*.md"))]
PROGRAMS = {"travis234": commands, "trvs": trvs}
COMMANDS = [
    (program, name)
    for program, package in PROGRAMS.items()
    for name in subcommands.find_subcommands(package)
]
parametrize_pages = pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)


def extract_code_blocks(page, language):
    return re.findall(rf"(?ms)^ *```{language}\n(.*?)^ *```", page.read_text())


def parse_example(line):
    """Parse the shell command `line` with its argument parser, which raises if it is invalid."""
    lexer = shlex.shlex(line, posix=True, punctuation_chars="|>&<;")
    lexer.whitespace_split = True
    program, *argv = itertools.takewhile(lambda arg: arg.strip("|>&<;") or not arg, lexer)
    if "--help" in argv or "--version" in argv:
        return
    if argv and argv[0] in subcommands.find_subcommands(PROGRAMS[program]):
        parser, _ = subcommands.load_subcommand(program, PROGRAMS[program], argv[0])
        command_args = (
            argv[1 : argv.index("--")] if program == "trvs" and "--" in argv else argv[1:]
        )
        parser.parse_args(command_args[:1] if argv[0] == "orchestrate" else command_args)
    else:
        assert program == "travis234", line
        parsed_args, unknown_args = build_agent_parser().parse_known_intermixed_args(argv)
        assert not unknown_args or parsed_args.extension, line


@pytest.mark.parametrize(("program", "name"), COMMANDS)
def test_command_help_has_example(program, name):
    parser, _ = subcommands.load_subcommand(program, PROGRAMS[program], name)
    assert re.search(rf"(?m)(^ *|-- ){program} {name}\b", parser.format_help().partition("\n\n")[2])


@parametrize_pages
def test_every_example_parses(page):
    shell = "\n".join(extract_code_blocks(page, "(?:sh|bash)")).replace("\\\n", " ")
    for line in re.findall(r"(?m)^ *((?:travis234|trvs)(?: .*)?)$", shell):
        parse_example(line)
    for text in extract_code_blocks(page, "toml"):
        assert "[[task]]" not in text or parse_plan(text, page.name)
    for text in extract_code_blocks(page, "json"):
        if '"orchestration"' in text:
            msgspec.convert(json.loads(text)["orchestration"], OrchestrationSettings)


@parametrize_pages
def test_link_targets_and_anchors_exist(page):
    prose = re.sub(r"(?s)```.*?```|`[^`\n]*`", "", page.read_text())
    for name, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", prose):
        target = page.parent / name if name else page
        assert target.exists(), name
        headings = re.findall(r"(?m)^#+ (.*)", target.read_text()) if anchor else [""]
        assert anchor in [re.sub(r"[^\w -]", "", h.lower()).replace(" ", "-") for h in headings]


def test_readme_lists_every_page():
    readme = PAGES[0].read_text()
    assert [page.name for page in PAGES[1:] if f"(docs/{page.name}" not in readme] == []


def test_generated_sections_are_current():
    regenerate_sections = runpy.run_path(REPOSITORY_ROOT / "scripts/update_docs.py")[
        "regenerate_sections"
    ]
    stale_pages = [
        page.name for page in PAGES if regenerate_sections(page.read_text()) != page.read_text()
    ]
    assert not stale_pages, "run scripts/update_docs.py"


@pytest.mark.parametrize(
    ("line", "expected"),
    [
        ("travis234 hand", "handoff"),
        ("travis234 land --re", "--resolve"),
        ("trvs verify-b", "verify-bundle"),
    ],
)
def test_bash_completes_commands_and_flags(line, expected):
    program = line.split()[0]
    script = run_cli("travis234", "completion", "bash", "--program", program).stdout
    script += f"\nCOMP_WORDS=({line}); COMP_CWORD={line.count(' ')}; _shtab_{program}"
    script += "\necho ${COMPREPLY[@]}"
    completed_process = subprocess.run(["bash"], input=script, capture_output=True, text=True)
    assert completed_process.stdout.split() == [expected]
