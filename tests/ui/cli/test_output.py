"""What the commands print: JSON errors, tables and suggested commands."""

import ast
import json
import re

import pytest
import wcwidth

from support import REPOSITORY_ROOT, run_cli
from support.record_builders import TaskBuilder
from travis.ui.cli import task_report
from travis.workers import api

SOURCE_PACKAGES = ("actors", "mailbox", "supervisor", "traaviis", "ui", "workers")
# These commands default to the latest run, which may not be the one that a message is about.
TARGET_COMMANDS = "status|logs|diff|attach|reply|cancel|resume|accept|land|clean|audit"
COMMAND_WITHOUT_ID = re.compile(rf"travis234 (?:{TARGET_COMMANDS})\b(?!:| (?:\{{|ID\b|--all\b)).*")


def iter_string_literals(node):
    """Yield the strings below `node`, except docstrings. An f-string keeps its placeholders."""
    if isinstance(node, ast.JoinedStr):
        yield "".join(
            part.value if isinstance(part, ast.Constant) else "{}" for part in node.values
        )
    elif isinstance(node, ast.Constant) and isinstance(node.value, str):
        yield node.value
    elif not (isinstance(node, ast.Expr) and isinstance(node.value, ast.Constant)):
        for child in ast.iter_child_nodes(node):
            yield from iter_string_literals(child)


def test_every_command_in_a_message_or_skill_has_an_id():
    violations = []
    for package in SOURCE_PACKAGES:
        for path in (REPOSITORY_ROOT / package).rglob("*"):
            text = path.read_text() if path.suffix in (".py", ".md") else ""
            if "travis234 " not in text:
                continue
            messages = iter_string_literals(ast.parse(text)) if path.suffix == ".py" else [text]
            violations += [
                (path.name, command)
                for message in messages
                for command in COMMAND_WITHOUT_ID.findall(message)
            ]
    assert violations == []


@pytest.mark.parametrize("verdict", [None, "verified", "needs_review", "rejected", "failed"])
def test_every_suggestion_for_a_task_has_its_id(verdict):
    builder = TaskBuilder(api.open_store(), "task")
    if verdict:
        builder.end(verdict, diffstat="1 file changed")
    suggestions = task_report.suggest_commands(api.Orchestrator().get_task_view(builder.id))
    assert {command.split()[1] for command, _ in suggestions} == {api.shorten_id(builder.id)}


def test_task_table_aligns_wide_characters(capsys):
    store, orchestrator = api.open_store(), api.Orchestrator()
    task_ids = [TaskBuilder(store, name).id for name in ("修正する", "fix")]
    task_report.print_task_table([orchestrator.get_task_view(task_id) for task_id in task_ids])
    _, *lines = capsys.readouterr().out.splitlines()
    assert len({wcwidth.width(line.partition("$")[0]) for line in lines}) == 1


@pytest.mark.parametrize(
    ("args", "exit_status", "code"),
    [
        (["status", "nothing"], 2, "not_found"),
        (["clean", "--discard"], 2, "usage"),
        (["handoff"], 2, "usage"),
        (["handoff", "Fix", "--rounds", "99"], 2, "usage"),
        (["list", "--cwd", "absent"], 1, "not_found"),
    ],
)
def test_error_under_json_is_one_document_on_stdout(tmp_path, args, exit_status, code):
    result = run_cli("travis234", *args, "--json", cwd=tmp_path)
    document = json.loads(result.stdout)
    assert (result.returncode, document["ok"]) == (exit_status, False)
    assert document["error"]["code"] == code
    assert document["error"]["message"] in result.stderr
