"""Report and select the tests of pytest and unittest.

This runs in the project's interpreter, so it needs only Python 3.7. It imports a runner's modules
only after the process has imported them.
"""

from __future__ import annotations

import os
import sys

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Callable, Iterator
    from typing import Any

_NESTED_RUN_VARIABLE = "TRAVIS234_INSIDE_TEST_RUN"


class _Recorder:
    """Writes the events of one run, and holds its selection."""

    is_active = False  # whether a run is in progress in this process

    def __init__(self, hooks_directory: str, runner: str) -> None:
        import json

        with open(os.path.join(hooks_directory, "config.json"), "rb") as file:
            config = json.load(file)
        self.selection: dict[str, list[str] | None] | None = config["selection"]
        self._runner = runner
        self._path = os.path.join(config["events"], os.urandom(8).hex() + ".jsonl")
        # Tests may replace these functions with mocks.
        self._encode = json.JSONEncoder(ensure_ascii=False).encode
        self._open, self._write, self._close = os.open, os.write, os.close

    def write_event(self, event_type: str, **fields: object) -> None:
        line = self._encode({"type": event_type, "runner": self._runner, **fields}) + "\n"
        descriptor = self._open(self._path, os.O_WRONLY | os.O_CREAT | os.O_APPEND, 0o600)
        try:
            self._write(descriptor, line.encode(errors="replace"))
        finally:
            self._close(descriptor)

    def start_run(self) -> None:
        _Recorder.is_active = True
        os.environ[_NESTED_RUN_VARIABLE] = str(os.getpid())
        self.write_event("start")

    def end_run(self) -> None:
        self.write_event("end")
        os.environ.pop(_NESTED_RUN_VARIABLE, None)
        _Recorder.is_active = False

    def is_selected(self, path: str, name: str) -> bool:
        if self.selection is None:
            return True
        names = self.selection.get(path, [])
        return names is None or not set(_split_name(name)).isdisjoint(
            _split_name(selected_name)[-1] for selected_name in names
        )


def _split_name(name: str) -> list[str]:
    return name.partition("[")[0].replace("::", ".").split(".")


def _is_nested_run() -> bool:
    return _Recorder.is_active or _NESTED_RUN_VARIABLE in os.environ


def _describe_error(error: BaseException) -> dict[str, str]:
    import traceback

    return {
        "errorType": "AssertionError"
        if isinstance(error, AssertionError)
        else type(error).__name__,
        "message": "".join(traceback.format_exception_only(type(error), error))[:8000],
    }


def _mark_wrapper(function: Any) -> Any:
    """Do what `pytest.hookimpl(hookwrapper=True)` does, before pytest is fully imported."""
    function.pytest_impl = {"hookwrapper": True}
    return function


class _PytestSelector:
    """A pytest plugin for each process that collects and runs tests, including xdist workers."""

    def __init__(self, recorder: _Recorder) -> None:
        self._recorder = recorder

    def pytest_configure(self, config: Any) -> None:
        if self._recorder.selection is not None:
            config.option.maxfail = 0
            config.known_args_namespace.cov_fail_under = 0

    @_mark_wrapper
    def pytest_make_collect_report(self, collector: Any) -> Iterator[None]:
        path = _get_node_path(collector)
        selection = self._recorder.selection
        is_excluded = selection is not None and path not in selection and _is_test_file(collector)
        # pytest stops with a usage error if it cannot find a test that an argument names.
        if is_excluded and not any("::" in str(arg) for arg in collector.config.args):
            collector.collect = list  # it returns no tests, and does not import the file
        yield

    def pytest_collection_modifyitems(self, items: list[Any]) -> None:
        if self._recorder.selection is not None:
            items[:] = [
                item
                for item in items
                if self._recorder.is_selected(_get_node_path(item), item.nodeid.partition("::")[2])
            ]

    @_mark_wrapper
    def pytest_runtest_makereport(self, item: Any, call: Any) -> Any:
        report = (yield).get_result()
        # xdist sends a report's attributes to the controller.
        report.travis234_fields = {"file": _get_node_path(item)}
        if call.excinfo:
            report.travis234_fields.update(_describe_error(call.excinfo.value))

    def pytest_sessionfinish(self, session: Any) -> None:
        no_tests_exit_code = 5
        if self._recorder.selection is not None and session.exitstatus == no_tests_exit_code:
            session.exitstatus = 0  # the selected tests may belong to a later invocation


def _get_node_path(node: Any) -> str:
    return str(getattr(node, "path", None) or node.fspath)


def _is_test_file(collector: Any) -> bool:
    pytest = sys.modules["pytest"]
    return isinstance(collector, pytest.File) and not isinstance(collector, pytest.Package)


class _PytestReporter:
    """A pytest plugin for the process that receives the results."""

    def __init__(self, recorder: _Recorder) -> None:
        self._recorder = recorder
        self._root = ""

    @_mark_wrapper
    def pytest_load_initial_conftests(self, early_config: Any) -> Any:
        self._recorder.start_run()
        early_config.add_cleanup(self._recorder.end_run)
        exception_info = (yield).excinfo
        if exception_info and hasattr(exception_info[1], "path"):  # ConftestImportFailure
            error = exception_info[1]
            fields = _describe_error(error.__cause__ or error)
            self._recorder.write_event("case", file=os.path.dirname(str(error.path)), **fields)

    def pytest_configure(self, config: Any) -> None:
        self._root = str(getattr(config, "rootpath", None) or config.rootdir)
        listing_options = ("collectonly", "showfixtures", "setuponly", "markers")
        if any(getattr(config.option, name, False) for name in listing_options):
            self._recorder.write_event("list")

    def pytest_collectreport(self, report: Any) -> None:
        if not report.passed:
            path = os.path.join(self._root, report.nodeid.partition("::")[0])
            lines = str(report.longrepr).splitlines()
            message = "\n".join([line[1:].strip() for line in lines if line[:2] == "E "] or lines)
            self._recorder.write_event("case", file=path, outcome=report.outcome, message=message)

    def pytest_runtest_logreport(self, report: Any) -> None:
        if report.outcome == "rerun" or (report.passed and report.when != "call"):
            return
        if report.skipped and hasattr(report, "context"):
            return  # a skipped subtest does not skip its test
        path, _, name = report.nodeid.partition("::")
        fields = {
            "file": os.path.join(self._root, path),
            "name": name or os.path.basename(path),
            "declaredName": _split_name(name)[-1] or None,
            "line": None if report.location[1] is None else report.location[1] + 1,
            "outcome": report.outcome,
            "message": str(report.longrepr)[-8000:] if report.failed else "",
        }
        fields.update(getattr(report, "travis234_fields", {}))
        self._recorder.write_event("case", **fields)


def _patch_pytest(module: Any, hooks_directory: str) -> None:
    get_config = module.get_config

    def get_config_with_plugins(*args: object, **kwargs: object) -> Any:
        config = get_config(*args, **kwargs)
        is_xdist_worker = (
            "execnet" in sys.modules
            and os.environ.get(_NESTED_RUN_VARIABLE) == str(os.getppid())
            and not _Recorder.is_active
        )
        if is_xdist_worker or not _is_nested_run():
            recorder = _Recorder(hooks_directory, "pytest")
            config.pluginmanager.register(_PytestSelector(recorder), "travis234-selector")
            if is_xdist_worker:
                _Recorder.is_active = True
            else:
                config.pluginmanager.register(_PytestReporter(recorder), "travis234-reporter")
        return config

    module.get_config = get_config_with_plugins


def _locate_module(name: str) -> str | None:
    """Return the path of the module `name`, which may have failed to import."""
    path: str | None = getattr(sys.modules.get(name), "__file__", None)
    if path:
        return os.path.abspath(path)
    stems = [os.path.join(entry, *name.split(".")) for entry in sys.path]
    candidates = [stem + ".py" for stem in stems] + stems
    return next((os.path.abspath(path) for path in candidates if os.path.exists(path)), None)


def _identify_unittest(test: Any) -> tuple[str | None, str]:
    """Return (path, name) of `test`. The name is empty if it stands for a whole module."""
    test = getattr(test, "test_case", test) if type(test).__name__ == "_SubTest" else test
    test_class = type(test)
    if test_class.__module__ == "unittest.loader":  # a module that was skipped or failed to import
        return _locate_module(test._testMethodName), ""
    if test_class.__name__ == "_ErrorHolder":  # as "setUpClass (module.Class)"
        fixture, _, owner = test.id().rstrip(")").partition(" (")
        return _locate_module(owner.rpartition(".")[0] if "Class" in fixture else owner), ""
    if hasattr(test, "_dt_test"):
        return os.path.abspath(test._dt_test.filename or "."), test.id()
    method_name = getattr(test, "_testMethodName", None) or str(test)
    return _locate_module(test_class.__module__), f"{test_class.__qualname__}::{method_name}"


def _filter_suite(suite: Any, recorder: _Recorder) -> bool:
    """Remove the unselected tests from `suite`, and return whether any test remains."""
    if hasattr(suite, "_tests"):
        suite._tests = [test for test in suite._tests if _filter_suite(test, recorder)]
        return bool(suite._tests)
    path, name = _identify_unittest(suite)
    return not (path and name) or recorder.is_selected(path, name)


def _observe_result(result: Any, recorder: _Recorder) -> None:
    """Make the unittest `result` also write each outcome to `recorder`."""

    def observe_method(method_name: str, outcome: str) -> None:
        method = getattr(result, method_name)

        def record_outcome(test: Any, *args: Any) -> Any:
            is_passed_subtest = method_name == "addSubTest" and args[-1] is None
            is_skipped_subtest = outcome == "skipped" and type(test).__name__ == "_SubTest"
            path, name = _identify_unittest(test)
            if not (is_passed_subtest or is_skipped_subtest):
                fields = _describe_error(args[-1][1]) if args and outcome == "failed" else {}
                recorder.write_event(
                    "case",
                    file=path or os.getcwd(),
                    name=name,
                    declaredName=_split_name(name)[-1] or None,
                    outcome=outcome,
                    **fields,
                )
            return method(test, *args)

        setattr(result, method_name, record_outcome)

    observe_method("addSuccess", "passed")
    for name in ("addSkip", "addExpectedFailure"):
        observe_method(name, "skipped")
    for name in ("addFailure", "addError", "addSubTest", "addUnexpectedSuccess"):
        observe_method(name, "failed")


def _patch_unittest(module: Any, hooks_directory: str) -> None:
    run = module.TextTestRunner.run

    def run_with_recorder(runner: Any, test: Any) -> Any:
        if _is_nested_run():
            return run(runner, test)
        recorder, make_result = _Recorder(hooks_directory, "unittest"), runner._makeResult

        def make_observed_result() -> Any:
            result = make_result()
            _observe_result(result, recorder)
            return result

        if recorder.selection is not None:
            _filter_suite(test, recorder)
            runner.failfast = False
        runner._makeResult = make_observed_result
        recorder.start_run()
        result = run(runner, test)
        recorder.end_run()
        runner._makeResult = make_result
        if recorder.selection is not None and not result.testsRun:
            result.testsRun = 1  # avoids exit code 5, which would stop a later invocation
        return result

    module.TextTestRunner.run = run_with_recorder


class _PatchingFinder:
    """An import hook that patches a module after it is executed."""

    def __init__(self, patches: dict[str, Callable[[Any, str], None]], directory: str) -> None:
        self._patches = patches
        self._hooks_directory = directory

    def find_spec(self, name: str, path: object = None, target: object = None) -> Any:
        patch = self._patches.pop(name, None)  # so that the search below skips this finder
        if patch is None:
            return None
        from importlib.util import find_spec

        try:
            spec: Any = find_spec(name)
        finally:
            self._patches[name] = patch
        if spec is None:
            return None
        exec_module = spec.loader.exec_module

        def execute_and_patch(module: Any) -> None:
            exec_module(module)
            if module.__name__ == name:
                patch(module, self._hooks_directory)

        spec.loader.exec_module = execute_and_patch
        return spec


def install_hooks(hooks_directory: str) -> None:
    patches: dict[str, Callable[[Any, str], None]] = {
        "_pytest.config": _patch_pytest,
        "unittest.runner": _patch_unittest,
    }
    for name in patches.keys() & sys.modules.keys():  # as by a .pth file, which runs earlier
        patches[name](sys.modules[name], hooks_directory)
    sys.meta_path.insert(0, _PatchingFinder(patches, hooks_directory))
