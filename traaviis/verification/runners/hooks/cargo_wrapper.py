"""Run `cargo test`, and report and select its tests. Stable Rust has only text output to parse."""

import json
import re
import subprocess
import sys
from itertools import batched
from pathlib import Path
from typing import TYPE_CHECKING, NamedTuple

if TYPE_CHECKING:
    from travis.traaviis.verification.runners.hooks import wrapper_support
else:
    import wrapper_support

# With one of these options, the command runs no tests or has another output format.
_UNSUPPORTED_OPTIONS = frozenset(
    {"--no-run", "--list", "--format", "--message-format", "--help", "-h"}
)
_COLOR_CODE_PATTERN = re.compile(r"\x1b(?:\[[\d;]*m|\(B)")
_BINARY_HEADER_PATTERN = re.compile(
    r"(?m)^ +(?:Running (?:unittests )?(.+) \(.*/([^/]+)-[0-9a-f]+\)|Doc-tests \S+)$"
)
_RESULT_PATTERN = re.compile(
    r"(?m)^test (.+?)(?: - (?:should panic|compile(?: fail)?))? \.\.\. (ok\b|ignored)?"
)
_DOCTEST_NAME_PATTERN = re.compile(r"(.+?) - (.*?) ?\(line (\d+)\)")
_TEST_FUNCTION_PATTERN = re.compile(r"#\[(?:\w+::)?test\b[^{;]*?\bfn (\w+)")
# Test names that these produce do not appear in the source as functions with #[test].
_GENERATED_TEST_PATTERN = re.compile(r"```|macro_rules!|(?m:^\w+!)|rstest|test_case|proptest")


class _Target(NamedTuple):
    crate_name: str
    source_path: Path
    package_directory: Path


def _read_workspace(cargo_argv: list[str], args: list[str]) -> tuple[Path, list[_Target]]:
    """Return the workspace's root directory and its targets."""
    argv = [*cargo_argv, "metadata", "--no-deps", "--offline", "--format-version=1"]
    for index, arg in enumerate(args):
        if arg.startswith("--manifest-path"):
            argv += [arg] if "=" in arg else args[index : index + 2]
    result = subprocess.run(argv, capture_output=True)
    if result.returncode:
        return Path.cwd(), []
    metadata = json.loads(result.stdout)
    return Path(metadata["workspace_root"]), [
        _Target(
            target["name"].replace("-", "_"),
            Path(target["src_path"]),
            Path(package["manifest_path"]).parent,
        )
        for package in metadata["packages"]
        for target in package["targets"]
    ]


def _locate_test(crate_roots: list[Path], name: str) -> Path:
    """Return the file that defines the test `name`, as `parser::tests::parses`.

    Packages in a workspace can have targets of the same name, so there may be several roots.
    """
    *modules, function_name = name.split("::")
    paths = []
    for path in crate_roots:
        directory = path.parent
        for module in modules:
            directory /= module
            candidates = (directory.with_suffix(".rs"), directory / "mod.rs")
            path = next(filter(Path.is_file, candidates), path)
        paths.append(path)
    return next((p for p in paths if function_name in wrapper_support.read_source(p)), paths[0])


def _build_filters(selection: dict[str, list[str] | None]) -> list[str]:
    """Return the substrings of the selected tests' names, or an empty list to run all tests."""
    filters = ["no-other-test"]
    for file, names in selection.items():
        if not file.endswith(".rs"):
            continue
        if names is None:
            source = wrapper_support.read_source(Path(file))
            names = _TEST_FUNCTION_PATTERN.findall(source)
            if not names or _GENERATED_TEST_PATTERN.search(source):
                return []
        filters += names
    return filters


def _record_binary(
    recorder: wrapper_support.Recorder, output: str, crate_roots: list[Path], root: Path
) -> None:
    """Record the results in the `output` of one test binary. Doctests have no `crate_roots`."""
    failure_lists = re.findall(r"(?m)^failures:\n((?:    .+\n)+)\ntest result: ", output)
    failed_names = {line.strip() for names in failure_lists for line in names.splitlines()}
    messages = dict(
        re.findall(r"(?ms)^---- ([^\n]+) stdout ----\n(.*?)(?=^---- |^failures:$)", output)
    )
    is_complete = bool(re.search(r"(?m)^test result: ", output))
    for name, status in _RESULT_PATTERN.findall(output):
        # With --nocapture, a test's own output separates its name from its status.
        is_failed = name in failed_names or not (status or is_complete)
        outcome = "failed" if is_failed else "skipped" if status == "ignored" else "passed"
        message = messages.get(name, "")[:8000]
        if doctest_match := _DOCTEST_NAME_PATTERN.fullmatch(name):
            # The line number is omitted, because it changes with unrelated edits.
            file, item = root / doctest_match[1], doctest_match[2]
            name, declared_name = f"{item} (doctest)".strip(), item.rpartition("::")[2] or None
        else:
            file, declared_name = _locate_test(crate_roots or [root], name), name.split("::")[-1]
        error_type = "AssertionError" if "assertion" in message else "panic"
        recorder.write_event(
            "case",
            file=file,
            name=name,
            declaredName=declared_name,
            outcome=outcome,
            errorType="NameError" if "Couldn't compile the test" in message else error_type,
            message=message,
        )
    if not is_complete and re.search(r"(?m)^running \d+ tests?$", output):
        message = f"The test binary exited before its tests finished.\n{output[-1500:]}"
        recorder.write_event("case", file=next(iter(crate_roots), root), message=message)


def _record_results(
    recorder: wrapper_support.Recorder, output: str, root: Path, targets: list[_Target]
) -> None:
    build_output, *fields = _BINARY_HEADER_PATTERN.split(output)
    if "error: could not compile" in build_output:
        errors = re.sub(r"(?ms)\A.*?^(?=error)", "", build_output)
        recorder.write_event("case", file=root, message=errors[:8000])
    for source, crate_name, binary_output in batched(fields, 3, strict=True):
        crate_roots = [
            target.source_path
            for target in targets
            if target.crate_name == crate_name
            and target.source_path == target.package_directory / source
        ]
        if source and not crate_roots:
            crate_roots = [root / source]
        _record_binary(recorder, binary_output, crate_roots, root)


def main() -> int:
    executable, args = wrapper_support.get_command()
    subcommand = next((arg for arg in args if not arg.startswith(("+", "-"))), None)
    options = {arg.partition("=")[0] for arg in args}
    if subcommand not in ("test", "t") or options & _UNSUPPORTED_OPTIONS:
        wrapper_support.execute_unchanged(executable, args)
    # Quiet output has no test names.
    args = [arg for arg in args if arg not in ("-q", "--quiet")]
    if "--no-fail-fast" not in options:
        args.insert(args.index(subcommand) + 1, "--no-fail-fast")
    recorder = wrapper_support.Recorder("cargo")
    if recorder.selection is not None and "--exact" not in options:
        if "--" not in args:
            args.append("--")
        args += _build_filters(recorder.selection)
    lines: list[str] = []

    def collect_line(line: str) -> str:
        lines.append(_COLOR_CODE_PATTERN.sub("", line))
        return line

    recorder.write_event("start")
    # The name of each test binary is on stderr, and its results are on stdout.
    exit_code = wrapper_support.stream_lines([executable, *args], collect_line, merges_stderr=True)
    toolchain = args[:1] if args[0].startswith("+") else []
    _record_results(recorder, "".join(lines), *_read_workspace([executable, *toolchain], args))
    recorder.write_event("end")
    return exit_code


if __name__ == "__main__":
    sys.exit(main())
