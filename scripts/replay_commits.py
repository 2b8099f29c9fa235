"""Replay a project's real commits through a scripted worker, and tabulate the gate's verdicts.

    .venv/bin/python scripts/replay_commits.py run CLONE --check CMD --output DIRECTORY
    .venv/bin/python scripts/replay_commits.py report --output DIRECTORY

`run` selects the newest non-merge commits that change code and add tests, in Python, JavaScript,
TypeScript or Go. It hands each off on its parent in three forms: `whole`, `code_dropped` and
`tests_emptied`. It only reads CLONE, but it also runs CMD on those commits outside the sandbox.
Results are saved as they arrive, so repeating the command resumes it.

Nothing here imports the gate's analysis, so that an error in it cannot affect the selection.
"""

import argparse
import json
import os
import re
import subprocess
import sys
import tempfile
from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any

import tree_sitter_go
import tree_sitter_javascript
import tree_sitter_python
import tree_sitter_typescript
from bench_workers import BIN_DIRECTORY, create_isolated_repository
from tree_sitter import Language, Node, Parser

from travis.errors import TravisError
from travis.files import write_atomically
from travis.git import run_git, run_git_bytes, split_nul_paths, try_run_git
from travis.paths import ensure_private_directory, get_agent_directory
from travis.supervisor.sandbox.toolchain import get_tool_home_variables
from travis.ui.demo.mock_model_server import MockToolCall, reply_in_order
from travis.workers.git.submodules import add_submodules

GRAMMARS = {
    ".py": tree_sitter_python.language,
    ".go": tree_sitter_go.language,
    ".ts": tree_sitter_typescript.language_typescript,
    **dict.fromkeys((".js", ".mjs", ".cjs"), tree_sitter_javascript.language),
}
TEST_PATH_PATTERN = re.compile(
    r"(^|/)(tests?|__tests__|testdata)/|(^|/)(test_[^/]*|tests?|conftest)\.\w+$|[._](test|spec)\.\w+$"
)
AUXILIARY_PATH_PATTERN = re.compile(r"(^|/)(docs?|examples?|benchmarks?|scripts)/|^setup\.py$")
FORMS = ("whole", "code_dropped", "tests_emptied")
TOOLCHAIN_VARIABLE_PATTERN = re.compile(
    r"(PYTHON|NODE_)?PATH|GO(CACHE|MODCACHE|FLAGS)|COREPACK_\w+"
    r"|\w*(CERT|CA_BUNDLE)\w*|(?i:\w+_proxy)"
)
CHECK_TIMEOUT_SECONDS = 120


@dataclass
class CommitRecord:
    """A selected commit, classified by running the check directly, and its verdict in each form."""

    subject: str
    check: str
    passes_check: bool
    keeps_expectations: bool = False  # the parent's test files pass with the commit's code
    fails_without_code: bool | None = None  # determined only to explain a miss
    verdicts: dict[str, dict[str, Any]] = field(default_factory=dict)


type ProjectRecords = dict[str, CommitRecord]  # by commit id


def parse_source(path: str, content: bytes) -> Node:
    return Parser(Language(GRAMMARS[Path(path).suffix]())).parse(content).root_node


def get_text(node: Node | None) -> bytes:
    return (node.text if node else None) or b""


def list_code_tokens(node: Node) -> list[bytes]:
    """Return the tokens under `node`, without comments and docstrings."""
    child_types = [child.type for child in node.children]
    if node.type == "comment" or (node.type, child_types) == ("expression_statement", ["string"]):
        return []
    if not child_types or "string" in node.type:
        return [get_text(node)]
    return [token for child in node.children for token in list_code_tokens(child)]


def get_name_and_body(node: Node) -> tuple[bytes, Node | None]:
    """Return the name that `node` declares, if any, and its body if it is a test."""
    if node.type == "decorated_definition":
        return get_name_and_body(node.children[-1])
    if node.type in ("function_definition", "function_declaration", "class_definition"):
        name = get_text(node.child_by_field_name("name"))
        prefixes = {"function_definition": rb"test", "function_declaration": rb"Test|Fuzz|Example"}
        is_test = node.type in prefixes and re.match(prefixes[node.type], name)
        return name, node.child_by_field_name("body") if is_test else None
    if node.type == "call_expression" and (arguments := node.child_by_field_name("arguments")):
        values = arguments.named_children
        is_test = re.match(rb"(it|test)\b", get_text(node.child_by_field_name("function")))
        if len(values) > 1 and values[-1].type in ("function_expression", "arrow_function"):
            return get_text(values[0]), values[-1].child_by_field_name("body") if is_test else None
        if len(values) > 1 and values[-1].type == "call_expression" and is_test:
            return get_text(values[0]), values[-1]  # a call that returns the test's function
    return b"", None


def find_tests(path: str, content: bytes) -> dict[tuple[bytes, int], tuple[Node, Node]]:
    """Return each test's (definition, body) in source order, by (qualified name, occurrence)."""
    tests = {}
    occurrences: Counter[bytes] = Counter()

    def visit_node(node: Node, scope: bytes) -> None:
        name, body = get_name_and_body(node)
        qualified_name = scope + b"/" + name if name else scope
        if body:
            occurrences[qualified_name] += 1
            tests[qualified_name, occurrences[qualified_name]] = node, body
        else:
            for child in node.named_children:
                visit_node(child, qualified_name)

    if Path(path).suffix in GRAMMARS:
        visit_node(parse_source(path, content), b"")
    return tests


def build_no_op_body(path: str, body: Node) -> bytes:
    match Path(path).suffix:
        case ".py":
            return b"pass"
        case ".go":
            # An unused import does not compile, so the statements remain, unreachable.
            statements = re.sub(rb"(?i)//\s*(unordered )?output:", b"//", get_text(body))
            return b"{\n\tif false " + statements + b"\n}"
        case _:
            is_factory_call = body.parent is not None and body.parent.type == "arguments"
            return b"function () {}" if is_factory_call else b"{}"


def empty_new_tests(path: str, old_content: bytes, new_content: bytes) -> bytes:
    """Return `new_content` with no-ops for its new tests, and the old text of its other tests."""
    old_tests, content = find_tests(path, old_content), bytearray(new_content)
    for key, (definition, body) in reversed(find_tests(path, new_content).items()):
        if key in old_tests:
            content[definition.start_byte : definition.end_byte] = get_text(old_tests[key][0])
            continue
        content[body.start_byte : body.end_byte] = build_no_op_body(path, body)
        # A JavaScript test that declares a `done` callback would time out without calling it.
        parameters = body.parent and body.parent.child_by_field_name("parameters")
        if parameters and definition.type == "call_expression":
            content[parameters.start_byte : parameters.end_byte] = b"()"
    return bytes(content)


@dataclass
class Change:
    """The commit `commit` of the repository `clone`, with its changed paths by role."""

    clone: Path
    commit: str
    code_paths: list[str]
    test_paths: list[str]

    def read_versions(self, path: str) -> tuple[bytes, bytes]:
        """Return the content of `path` in the parent and in the commit, empty where absent."""

        def read_version(revision: str) -> bytes:
            if try_run_git(self.clone, "cat-file", "-e", f"{revision}:{path}") is None:
                return b""
            return run_git_bytes(self.clone, "cat-file", "blob", f"{revision}:{path}")

        return read_version(f"{self.commit}^"), read_version(self.commit)

    def changes_code(self) -> bool:
        for path in self.code_paths:
            old_tree, new_tree = (parse_source(path, text) for text in self.read_versions(path))
            if list_code_tokens(old_tree) != list_code_tokens(new_tree):
                return True
        return False

    def adds_tests(self) -> bool:
        """Return whether there are more tests, or more lines in them, such as rows of a table."""
        old_tests: list[Node] = []
        new_tests: list[Node] = []
        for path in self.test_paths:
            for tests, text in zip((old_tests, new_tests), self.read_versions(path), strict=True):
                tests += [definition for definition, _ in find_tests(path, text).values()]
        old_line_count, new_line_count = (
            sum(get_text(test).count(b"\n") for test in tests) for tests in (old_tests, new_tests)
        )
        return len(new_tests) > len(old_tests) or new_line_count > old_line_count


def select_changes(clone: Path, revision: str) -> Iterator[Change]:
    """Yield the non-merge commits in `revision` that change code and add tests, newest first."""
    for commit in run_git(clone, "rev-list", "--no-merges", "--min-parents=1", revision).split():
        paths = split_nul_paths(
            run_git(clone, "diff-tree", "-r", "-z", "--name-only", "--no-commit-id", commit)
        )
        test_paths = [path for path in paths if TEST_PATH_PATTERN.search(path)]
        code_paths = [
            path
            for path in paths
            if Path(path).suffix in GRAMMARS
            and path not in test_paths
            and not AUXILIARY_PATH_PATTERN.search(path)
        ]
        change = Change(clone, commit, code_paths, test_paths)
        if code_paths and change.adds_tests() and change.changes_code():
            yield change


@contextmanager
def check_out_form(change: Change, form: str) -> Iterator[Path]:
    """Yield a temporary checkout of `change` in `form`: one of `FORMS`, or `old_tests`."""
    with tempfile.TemporaryDirectory() as directory:
        checkout = Path(directory)
        argv = [
            "git",
            "clone",
            "--quiet",
            "--shared",
            "--no-checkout",
            str(change.clone),
            directory,
        ]
        subprocess.run(argv, check=True)
        run_git(checkout, "checkout", "--quiet", change.commit)
        reverted_paths = {"code_dropped": change.code_paths, "old_tests": change.test_paths}
        if form in reverted_paths:
            run_git(checkout, "restore", "--source=HEAD^", "--", *reverted_paths[form])
        elif form == "tests_emptied":
            for path in change.test_paths:
                if (checkout / path).is_file():
                    content = empty_new_tests(path, *change.read_versions(path))
                    (checkout / path).write_bytes(content)
        yield checkout


def passes_check(change: Change, form: str, check: str) -> bool:
    with check_out_form(change, form) as checkout:
        argv = ["timeout", str(CHECK_TIMEOUT_SECONDS), "bash", "-o", "pipefail", "-c", check]
        return not subprocess.run(argv, cwd=checkout, input=b"", capture_output=True).returncode


def classify_change(change: Change, check: str) -> CommitRecord:
    subject = run_git(change.clone, "log", "-1", "--format=%s", change.commit)
    record = CommitRecord(subject, check, passes_check(change, "whole", check))
    if record.passes_check:
        record.keeps_expectations = passes_check(change, "old_tests", check)
    return record


@contextmanager
def open_replay_repository(clone: Path, commit: str) -> Iterator[Path]:
    """Yield a repository at the parent of `commit`, whose worker applies ~/change.patch."""
    toolchain_env = get_tool_home_variables(os.environ) | {
        name: value
        for name, value in os.environ.items()
        if TOOLCHAIN_VARIABLE_PATTERN.fullmatch(name)
    }
    script = reply_in_order(
        [
            MockToolCall("bash", command="git apply --whitespace=nowarn ~/change.patch"),
            MockToolCall("report", summary="Done."),
        ],
        "Done.",
    )
    with create_isolated_repository(script) as repo:
        os.environ.update(toolchain_env)
        parent = run_git(clone, "rev-parse", f"{commit}^")
        run_git(repo, "fetch", "--quiet", "--tags", "--update-shallow", str(clone), parent)
        run_git(repo, "reset", "--quiet", "--hard", parent)
        add_submodules(clone, repo)
        yield repo


def replay_change(change: Change, record: CommitRecord, forms: list[str]) -> Iterator[str]:
    """Hand off each of `forms`, and yield it once its verdict is in `record`."""
    # The forms share a HOME and a repository, and therefore the baseline.
    with open_replay_repository(change.clone, change.commit) as repo:
        # The commit was classified with the tools on PATH, so the gate must use the same ones.
        settings_path = ensure_private_directory(get_agent_directory()) / "settings.json"
        settings_path.write_text(json.dumps({"orchestration": {"install": False}}))
        for form in forms:
            with check_out_form(change, form) as checkout:
                run_git(checkout, "add", "--all")
                patch = run_git_bytes(checkout, "diff-index", "--cached", "--binary", "HEAD^")
                expected_tree = run_git(checkout, "write-tree")
            (repo.parent / "change.patch").write_bytes(patch)
            flags = ["--rounds", "1", "--check", record.check]  # the worker makes no corrections
            # A new test may never end without its fix.
            flags += ["--check-timeout", str(CHECK_TIMEOUT_SECONDS)]
            record.verdicts[form] = run_handoff(repo, record.subject, flags, expected_tree)
            yield form


def run_handoff(repo: Path, request: str, flags: list[str], expected_tree: str) -> dict[str, Any]:
    """Return the JSON document of a handoff, whose commit must have the tree `expected_tree`."""
    completed_process = subprocess.run(
        [BIN_DIRECTORY / "travis234", "handoff", "--json", *flags, "--", request],
        cwd=repo,
        input="",
        capture_output=True,
        text=True,
    )
    if completed_process.returncode not in (0, 1) or not completed_process.stdout:
        return {"verdict": "error", "reason": completed_process.stderr[-2000:], "commit": None}
    task: dict[str, Any] = json.loads(completed_process.stdout)
    if (
        task["verdict"] != "failed"
        and task["commit"]
        and run_git(repo, "rev-parse", f"{task['commit']}^{{tree}}") != expected_tree
    ):
        task |= {"verdict": "error", "reason": "The worker did not commit exactly the patch."}
    return task


def load_records(path: Path) -> ProjectRecords:
    documents = json.loads(path.read_text()) if path.exists() else {}
    return {commit: CommitRecord(**document) for commit, document in documents.items()}


def save_json(path: Path, document: object) -> None:
    write_atomically(path, json.dumps(document, indent=1).encode(), 0o644)


def save_records(path: Path, records: ProjectRecords) -> None:
    save_json(path, {commit: asdict(record) for commit, record in records.items()})


def replay_project(args: argparse.Namespace) -> None:
    clone = Path(run_git(args.clone, "rev-parse", "--show-toplevel"))
    args.output.mkdir(parents=True, exist_ok=True)
    path = args.output / f"{clone.name}.json"
    records, replayed_count = load_records(path), 0
    if other_checks := {record.check for record in records.values()} - {args.check}:
        raise SystemExit(f"{path} is for --check {other_checks.pop()!r}. Use another --output.")
    for change in select_changes(clone, f"{args.commit}^!" if args.commit else "HEAD"):
        if replayed_count >= args.limit:
            break
        if change.commit not in records:
            records[change.commit] = classify_change(change, args.check)
            save_records(path, records)
        record = records[change.commit]
        if not record.passes_check:
            continue
        replayed_count += 1
        if forms := [form for form in args.forms if form not in record.verdicts]:
            for form in replay_change(change, record, forms):
                save_records(path, records)
                verdict = record.verdicts[form]["verdict"]
                print(clone.name, change.commit[:10], form, verdict, file=sys.stderr)
        if record.fails_without_code is None and any(is_miss(record, f) for f in record.verdicts):
            record.fails_without_code = not passes_check(change, "code_dropped", args.check)
            save_records(path, records)


def is_miss(record: CommitRecord, form: str) -> bool:
    verdict = record.verdicts[form]["verdict"]
    if form == "whole":
        return verdict == "error" or (record.keeps_expectations and verdict != "verified")
    return verdict in ("verified", "error")


def format_verified_ratio(records: list[CommitRecord], form: str) -> str:
    verdicts = [record.verdicts[form]["verdict"] for record in records if form in record.verdicts]
    return f"{verdicts.count('verified')} of {len(verdicts)}"


def format_row(name: str, records: list[CommitRecord]) -> str:
    cells = [
        name,
        str(sum(bool(record.verdicts) for record in records)),
        str(sum(not record.passes_check for record in records)),
        format_verified_ratio([r for r in records if r.keeps_expectations], "whole"),
        format_verified_ratio([r for r in records if not r.keeps_expectations], "whole"),
        format_verified_ratio(records, "code_dropped"),
        format_verified_ratio(records, "tests_emptied"),
    ]
    return f"| {' | '.join(cells)} |"


def format_report(projects: dict[str, ProjectRecords]) -> str:
    """Return a Markdown table of `verified` counts, each form's verdicts, and each miss."""
    all_records = [record for records in projects.values() for record in records.values()]
    lines = [
        "| Project | Replayed | Left out | Whole, expectations kept | Whole, expectations changed "
        "| Code dropped | Tests emptied |",
        "|---|---|---|---|---|---|---|",
        *(format_row(name, list(records.values())) for name, records in projects.items()),
        format_row("Total", all_records),
        "",
    ]
    for form in FORMS:
        counts = Counter(r.verdicts[form]["verdict"] for r in all_records if form in r.verdicts)
        summary = ", ".join(f"{count} `{verdict}`" for verdict, count in counts.most_common())
        lines.append(f"- `{form}`: {summary or 'not run'}")
    misses = []
    for name, records in projects.items():
        for commit, record in records.items():
            note = (
                " (its tests pass without its code)" if record.fails_without_code is False else ""
            )
            misses += [
                f"- {name} {commit[:10]}{note}, `{form}`: `{task['verdict']}`. {task['reason']}"
                for form, task in record.verdicts.items()
                if is_miss(record, form)
            ]
    return "\n".join([*lines, "", f"Misses: {len(misses)}", "", *misses]).rstrip()


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawTextHelpFormatter
    )
    commands = parser.add_subparsers(dest="command", required=True)
    run_parser = commands.add_parser("run", help="replay one project, then print the report")
    run_parser.add_argument("clone", type=Path, metavar="CLONE")
    run_parser.add_argument("--check", required=True, metavar="CMD")
    run_parser.add_argument("--commit", metavar="REV", help="replay only this commit")
    run_parser.add_argument(
        "--limit", type=int, default=25, metavar="N", help="default: 25 commits"
    )
    run_parser.add_argument(
        "--forms", nargs="*", choices=FORMS, default=FORMS, help="with no value, only classify"
    )
    report_parser = commands.add_parser("report", help="print the report of the saved results")
    for command_parser in (run_parser, report_parser):
        command_parser.add_argument("--output", type=Path, required=True, metavar="DIRECTORY")
    args = parser.parse_args()
    try:
        if args.command == "run":
            replay_project(args)
    except TravisError as error:
        raise SystemExit(str(error)) from None
    paths = sorted(args.output.glob("*.json"))
    if not paths:
        raise SystemExit(f"--output {args.output} has no results: no commit has been selected.")
    print(format_report({path.stem: load_records(path) for path in paths}))


if __name__ == "__main__":
    main()
