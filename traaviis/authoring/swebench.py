"""Convert SWE-bench rows to tasks. Each row's patches are committed in a temporary clone."""

import json
import re
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from pathlib import Path
from typing import Annotated

import msgspec

from travis.git import (
    NO_GIT_CONFIG_ENV,
    GitError,
    Repository,
    as_repository,
    get_git_common_directory,
    run_git,
)
from travis.json_depth import check_json_depth
from travis.text import format_count, format_name_list
from travis.traaviis.authoring import repository_export
from travis.traaviis.authoring.suite_builder import TaskSource
from travis.traaviis.from_repo import TaskRequest
from travis.traaviis.refusal import Refusal
from travis.traaviis.refusal_codes import RefusalCode
from travis.traaviis.storage.canonical_json import Document
from travis.traaviis.storage.content_ids import digest_bytes

_MALFORMED = RefusalCode.ROWS_MALFORMED
_MAX_FILE_BYTES = 512 * 2**20
_NonBlankText = Annotated[str, msgspec.Meta(pattern=r"\S")]
_COMMITTER_ARGS = ("-c", "user.name=trvs", "-c", "user.email=trvs@example.invalid")


class Row(msgspec.Struct, kw_only=True):
    instance_id: Annotated[str, msgspec.Meta(pattern=r"^[A-Za-z0-9_][A-Za-z0-9_.+-]{0,199}\Z")]
    base_commit: Annotated[str, msgspec.Meta(pattern=r"^[0-9a-fA-F]{7,64}\Z")]
    problem_statement: _NonBlankText
    patch: str
    test_patch: str
    fail_to_pass: list[str] = msgspec.field(default_factory=list, name="FAIL_TO_PASS")
    pass_to_pass: list[str] = msgspec.field(default_factory=list, name="PASS_TO_PASS")


def read_rows(path: Path) -> list[Row]:
    """Return the validated rows of the file `path`, without duplicates."""
    rows: dict[str, Row] = {}
    for location, fields in _iter_json_objects(path):
        row = _parse_row(fields, location)
        if rows.setdefault(row.instance_id.lower(), row) != row:
            raise Refusal(_MALFORMED, f"{location}: duplicate instance_id {row.instance_id}.")
    if not rows:
        raise Refusal(_MALFORMED, f"{path} has no rows.")
    return list(rows.values())


def _iter_json_objects(path: Path) -> Iterator[tuple[str, Document]]:
    """Yield (location, object) from JSON Lines or a JSON array, as SWE-bench accepts both."""
    try:
        with path.open(encoding="utf-8-sig") as file:
            if (
                path.stat().st_size > _MAX_FILE_BYTES
                or len(text := file.read(_MAX_FILE_BYTES + 1)) > _MAX_FILE_BYTES
            ):
                raise Refusal(_MALFORMED, f"{path} is over the limit of 512 MiB. Split it.")
    except UnicodeDecodeError:
        raise Refusal(_MALFORMED, f"{path} is not UTF-8 text. Export the rows as JSONL.") from None
    location = str(path)
    try:
        if re.match(r"\s*\[", text):
            for number, fields in enumerate(
                msgspec.json.decode(check_json_depth(text), type=list[Document]), 1
            ):
                yield f"{path}, row {number}", fields
            return
        for number, line in enumerate(re.finditer(r"(?m)^.*", text), 1):
            if line[0].strip():
                location = f"{path}, line {number}"
                yield location, msgspec.json.decode(check_json_depth(line[0]), type=Document)
    except (msgspec.MsgspecError, RecursionError) as error:
        message = f"{location}: {error}. Give one JSON object on each line, or one array of them."
        raise Refusal(_MALFORMED, message) from None


def _parse_row(fields: Document, location: str) -> Row:
    for key in ("FAIL_TO_PASS", "PASS_TO_PASS"):
        # The published rows hold each list as JSON inside a string.
        try:
            raw_value = fields.get(key) or []
            fields[key] = (
                json.loads(check_json_depth(raw_value)) if isinstance(raw_value, str) else raw_value
            )
        except ValueError:
            raise Refusal(_MALFORMED, f"{location}: {key} must be a JSON list of names.") from None
    try:
        return msgspec.convert(fields, Row)
    except msgspec.ValidationError as error:
        problem = re.sub(r"`str` matching regex '.*'", "a value in SWE-bench's form", str(error))
        raise Refusal(_MALFORMED, f"{location}: {problem}.") from None


def build_task_sources(
    rows: Sequence[Row],
    settings: TaskRequest,
    scratch_directory: Path,
    report_progress: Callable[[str], object],
) -> Iterator[TaskSource]:
    """Return a source for each row whose base commit exists, cloning into `scratch_directory`."""
    repository, clone = settings.repository, scratch_directory / "clone"
    source = repository_export.open_repository(repository)
    git_input = "".join(f"{row.base_commit}^{{commit}}\n" for row in rows).encode()
    object_types = run_git(
        source, "cat-file", "--batch-check=%(objecttype)", stdin=git_input
    ).splitlines()
    available_rows = [
        row for row, object_type in zip(rows, object_types, strict=True) if object_type == "commit"
    ]
    if not available_rows:
        message = f"{repository} has no row's base_commit. Pass a full clone as --repo."
        raise Refusal(RefusalCode.FIX_UNKNOWN, message)
    if missing_count := len(rows) - len(available_rows):
        row_count_text = format_count(missing_count, "row")
        report_progress(f"Skipped {row_count_text} whose base_commit is not in {repository}.")
    git_directory = str(get_git_common_directory(source))
    run_git(
        Repository(scratch_directory, None, None),
        "clone",
        "--quiet",
        "--shared",
        "--no-checkout",
        "--template=",
        git_directory,
        str(clone),
    )
    return (_build_task_source(row, settings._replace(repository=clone)) for row in available_rows)


def _build_task_source(row: Row, settings: TaskRequest) -> TaskSource:
    fingerprint, clone = digest_bytes(msgspec.json.encode(row)), settings.repository
    if not row.patch.strip():
        return TaskSource(
            row.instance_id, fingerprint, Refusal(RefusalCode.FIX_UNKNOWN, "The row has no patch.")
        )
    try:
        test_commit = _commit_patch(clone, row.base_commit, row.test_patch)
        fix_commit = _commit_patch(clone, test_commit, row.patch)
    except GitError as error:
        refusal = Refusal(RefusalCode.FIX_FAILS, f"The row's patches do not apply: {error}")
        return TaskSource(row.instance_id, fingerprint, refusal)
    request = settings._replace(
        name=row.instance_id,
        objective=row.problem_statement.replace("\r\n", "\n").replace("\0", ""),
        base=row.base_commit,
        fix=fix_commit,
        hidden_test_paths=tuple(
            repository_export.list_changed_files(as_repository(clone), row.base_commit, test_commit)
        ),
        test_filter=partial(filter_required_tests, row),
    )
    return TaskSource(row.instance_id, fingerprint, request)


def _commit_patch(clone: Path, parent: str, patch: str) -> str:
    run_in_clone = partial(run_git, clone, env=NO_GIT_CONFIG_ENV)
    run_in_clone("read-tree", parent)
    if patch.strip():
        terminated_patch = patch.removesuffix("\n") + "\n"
        run_in_clone("apply", "--cached", "--whitespace=nowarn", stdin=terminated_patch.encode())
    return run_in_clone(
        *_COMMITTER_ARGS, "commit-tree", run_in_clone("write-tree"), "-p", parent, "-m", "Fix"
    )


def filter_required_tests(row: Row, passed_tests: list[str]) -> list[str]:
    """Return the `passed_tests` that `row` lists, or all of them if FAIL_TO_PASS is empty."""
    if not row.fail_to_pass:
        return passed_tests
    tests_by_name = defaultdict(list)
    for test in passed_tests:
        qualifier, _, name = test.partition("::") if "::" in test else ("", "", test)
        # The published names were parsed from logs, and some are truncated at a space.
        for key in {name, name.partition(" ")[0]}:
            tests_by_name[key].append((f".{qualifier}", test))

    def find_matching_tests(listed_name: str) -> list[str]:
        qualifier, name = _split_test_name(listed_name)
        return [
            test
            for reported_qualifier, test in tests_by_name[name]
            if not qualifier
            or reported_qualifier.endswith(f".{qualifier}")
            or f".{qualifier}".endswith(reported_qualifier)
        ]

    if missing_tests := [name for name in row.fail_to_pass if not find_matching_tests(name)]:
        test_names = format_name_list(missing_tests, 3)
        message = f"These FAIL_TO_PASS tests do not pass here with the patch: {test_names}"
        raise Refusal(RefusalCode.FIX_FAILS, message)
    required_names = {
        test
        for name in (*row.fail_to_pass, *row.pass_to_pass)
        for test in find_matching_tests(name)
    }
    return [test for test in passed_tests if test in required_names]


def _split_test_name(listed_name: str) -> tuple[str, str]:
    """Return (dotted module or class, test name) for a name in pytest or unittest format."""
    if unittest_match := re.fullmatch(r"(\w+) \(([\w.]+)\)", listed_name):
        return unittest_match[2].removesuffix(f".{unittest_match[1]}"), unittest_match[1]
    base_name, bracket, parameters = listed_name.partition("[")
    *qualifiers, name = base_name.split("::")
    dotted_name = ".".join(
        qualifier.removesuffix(".py").replace("/", ".") for qualifier in qualifiers
    )
    return dotted_name, name + bracket + parameters
