"""Run `go test` with -json, report and select its tests, and print its usual output."""

import json
import re
import subprocess
import sys
from collections import defaultdict
from functools import cache
from pathlib import Path
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from travis.traaviis.verification.runners.hooks import wrapper_support
else:
    import wrapper_support

_TEST_FUNCTION_PATTERN = re.compile(r"(?m)^func ((?:Test|Example|Fuzz)\w*)\(")
# With one of these flags, the command runs no tests or has another output format.
_UNSUPPORTED_FLAGS = frozenset({"bench", "c", "fuzz", "h", "help", "list", "n"})
_OUTCOME_BY_ACTION = {"pass": "passed", "fail": "failed", "skip": "skipped"}


@cache
def _index_test_functions(directory: Path) -> dict[str, Path]:
    """Return the file of each test function in the package at `directory`."""
    return {
        name: path
        for path in sorted(directory.glob("*_test.go"))
        for name in _TEST_FUNCTION_PATTERN.findall(wrapper_support.read_source(path))
    }


def _build_run_pattern(selection: dict[str, list[str] | None]) -> str:
    selected_names: set[str] = set()
    for file, names in selection.items():
        if not file.endswith(".go"):
            continue
        path_by_name = _index_test_functions(Path(file).parent)
        if names is None:
            names = [name for name, path in path_by_name.items() if path == Path(file)]
        # Any test in the package may call a helper or a suite's method.
        is_indirect = not names or not path_by_name.keys() >= set(names)
        selected_names.update(path_by_name if is_indirect else names)
    return f"^({'|'.join(sorted(selected_names))})$"


class _EventParser:
    """Collects the results in the output of `go test -json`."""

    def __init__(self, flags: set[str]) -> None:
        self._flags = flags
        # Keys are (package, test). The test is empty for the package's own entry.
        self.outcomes: dict[tuple[str, str], str] = {}
        self.outputs: defaultdict[tuple[str, str], list[str]] = defaultdict(list)

    def handle_line(self, line: str) -> str:
        """Record the event in `line`, and return the text to print for it."""
        try:
            event = json.loads(line)
            action = event["Action"]
        except ValueError, LookupError, TypeError:
            return line
        key = event.get("Package") or event.get("ImportPath", ""), event.get("Test", "")
        text: str = event.get("Output", "")
        if not text.startswith("=== "):
            self.outputs[key].append(text)
        if action == "run":
            self.outcomes[key] = self.outcomes.get(key, "unfinished")
        elif action in _OUTCOME_BY_ACTION and self.outcomes.get(key) != "failed":
            self.outcomes[key] = _OUTCOME_BY_ACTION[action]
        if failed_build := event.get("FailedBuild"):
            self.outputs[key][:0] = self.outputs[failed_build, ""]
        if "json" in self._flags:
            return line
        if "v" in self._flags:
            return text
        if action == "fail":
            return self._collect_failure_output(*key)
        return "" if key[1] or text == "PASS\n" else text

    def _collect_failure_output(self, package: str, test: str) -> str:
        if test:
            return "".join(self.outputs[package, test])
        # A timeout or an exit leaves the running tests without a result.
        return "".join(
            "".join(self.outputs[key])
            for key, outcome in self.outcomes.items()
            if key[0] == package and outcome == "unfinished"
        )


def _locate_packages(go_argv: list[str], packages: set[str]) -> dict[str, Path]:
    argv = [*go_argv, "list", "-e", "-find", "-f", "{{.ImportPath}} {{.Dir}}", *sorted(packages)]
    output = subprocess.run(argv, capture_output=True, text=True, errors="replace").stdout
    pairs = (line.partition(" ") for line in output.splitlines())
    return {package: Path(directory) for package, _, directory in pairs if directory}


def _record_results(
    recorder: wrapper_support.Recorder, parser: _EventParser, go_argv: list[str]
) -> None:
    directories = _locate_packages(go_argv, {package for package, _ in parser.outcomes})
    # A package can fail without a failed test: in the build, in `init` or in TestMain.
    packages_with_failed_tests = {
        package
        for (package, test), outcome in parser.outcomes.items()
        if test and outcome in ("failed", "unfinished")
    }
    for (package, test), outcome in parser.outcomes.items():
        if not test and (outcome != "failed" or package in packages_with_failed_tests):
            continue
        directory = directories.get(package, Path.cwd())
        function_name = test.partition("/")[0]
        message = "".join(parser.outputs[package, test])[:8000]
        recorder.write_event(
            "case",
            file=_index_test_functions(directory).get(function_name, directory),
            name=test,
            declaredName=function_name or None,
            outcome="failed" if outcome == "unfinished" else outcome,
            errorType="panic" if "panic: " in message else "AssertionError",
            message="" if outcome == "passed" else message,
        )


def main() -> int:
    executable, args = wrapper_support.get_command()
    # Only -C may precede the subcommand.
    index = 2 if args[0] == "-C" else int(args[0].startswith("-C="))
    flags = {arg.lstrip("-").partition("=")[0] for arg in args if arg.startswith("-")}
    if args[index : index + 1] != ["test"] or flags & _UNSUPPORTED_FLAGS:
        wrapper_support.execute_unchanged(executable, args)
    subcommand = args.pop(index)
    directory_length = 2 if args[:1] == ["-C"] else int(bool(args) and args[0].startswith("-C="))
    go_argv = [executable, *args[:directory_length]]
    recorder, parser = wrapper_support.Recorder("go"), _EventParser(flags)
    # The command's own flags come later, so they take precedence.
    argv = [*go_argv, subcommand, "-json"]
    if recorder.selection is not None:
        argv.append(f"-run={_build_run_pattern(recorder.selection)}")
    recorder.write_event("start")
    argv += args[directory_length:]
    exit_code = wrapper_support.stream_lines(argv, parser.handle_line, merges_stderr=False)
    _record_results(recorder, parser, go_argv)
    recorder.write_event("end")
    return exit_code


if __name__ == "__main__":
    sys.exit(main())
