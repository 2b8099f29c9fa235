import pytest

from support.runners import get_results, require_program, run_instrumented
from travis.traaviis.verification.runners import results

PYTEST_FILES = {
    "calc.py": "def add(a, b): return a - b\n",
    "test_calc.py": """import calc, pytest
@pytest.mark.parametrize("b", [0, 1])
def test_add(b): assert calc.add(1, b) == 1 + b
class TestOther:
    def test_div(self): calc.div(1, 1)
    def test_crash(self): 1 / 0
    def test_skip(self): pytest.skip()
""",
    "test_import.py": "from calc import div\ndef test_div(): pass\n",
}
PYTEST_RESULTS = {
    "test_calc.py::test_add[0]": "passed",
    "test_calc.py::test_add[1]": "assertion",
    "test_calc.py::TestOther::test_div": "missing_name",
    "test_calc.py::TestOther::test_crash": "other",
    "test_calc.py::TestOther::test_skip": "skipped",
    "test_import.py": "missing_name",
}
UNITTEST_FILES = {
    "calc.py": PYTEST_FILES["calc.py"],
    "test_calc.py": """import calc, unittest
class T(unittest.TestCase):
    def test_zero(self): self.assertEqual(calc.add(1, 0), 1)
    def test_add(self):
        for b in (0, 1):
            with self.subTest(b): self.assertEqual(calc.add(1, b), 1 + b)
    def test_div(self): calc.div(1, 1)
    def test_skip(self): self.skipTest("no")
class Fixture(unittest.TestCase):
    @classmethod
    def setUpClass(cls): raise unittest.SkipTest
    def test_never(self): pass
if __name__ == "__main__": unittest.main()
""",
    "test_import.py": "from calc import div\n",
}


@pytest.mark.parametrize(
    "command",
    [
        "pytest --junitxml=own.xml",
        "pytest -p xdist -n 1",
        "pytest test_import.py; python -m pytest test_calc.py",
        "PYTHONPATH=. pytest",
        pytest.param("make", marks=require_program("make")),
        pytest.param("VIRTUALENV_NO_SEED=1 tox -q", marks=require_program("tox")),
    ],
)
def test_pytest_results_are_independent_of_the_command(tmp_path, command):
    tox_config = "[testenv]\nskip_install=true\nallowlist_externals=pytest\ncommands=pytest\n"
    files = PYTEST_FILES | {"Makefile": "test:\n\t-pytest\n", "tox.ini": tox_config}
    report = run_instrumented(tmp_path, files, command)
    assert (get_results(report), report.is_complete) == (PYTEST_RESULTS, True)
    assert "assert 0 == " in report.test_cases["test_calc.py::test_add[1]"].message


@pytest.mark.parametrize(
    "command", ["pytest -x", "pytest test_calc.py test_other.py::test_it", "pytest -p xdist -n 1"]
)
def test_pytest_runs_only_the_selection(tmp_path, command):
    selection = [results.TestSelector("test_calc.py", name) for name in ("test_add", "test_div")]
    files = PYTEST_FILES | {"test_other.py": "def test_it(): pass"}
    if "::" not in command:
        files["test_other.py"] = "raise ImportError"
    report = run_instrumented(tmp_path, files, command, selection)
    assert get_results(report) == dict(list(PYTEST_RESULTS.items())[:3])
    assert {case.selector for case in report.test_cases.values()} == set(selection)


def test_selection_reaches_a_later_invocation_in_a_subdirectory(tmp_path):
    files = {f"{name}/test_it.py": "def test_it(): pass" for name in "ab"}
    command = "cd a && pytest && python -m unittest && cd ../b && pytest"
    report = run_instrumented(tmp_path, files, command, [results.TestSelector("b/test_it.py")], 0)
    assert get_results(report) == {"b/test_it.py::test_it": "passed"}


def test_conftest_import_error_is_the_result_of_the_tests_below_it(tmp_path):
    report = run_instrumented(tmp_path, {"tests/conftest.py": "import absent"}, "pytest")
    test_case = results.TestCase(file="tests/a/b.py", name="t", outcome="passed", runner="pytest")
    load_error = results.find_result(report.test_cases, test_case)
    assert (load_error.id, load_error.failure_kind) == ("tests", "missing_name")
    assert "absent" in load_error.message


def test_runner_started_by_a_test_is_not_reported(tmp_path):
    test = """import pytest, subprocess
def test_outer():
    assert subprocess.call(["pytest", "inner.py"]) == pytest.main(["inner.py"]) == 1
"""
    files = {"test_outer.py": test, "inner.py": "def test_inner(): assert False"}
    report = run_instrumented(tmp_path, files, "pytest", [results.TestSelector("test_outer.py")])
    assert get_results(report) == {"test_outer.py::test_outer": "passed"}


@pytest.mark.parametrize("command", ["pytest", "python -m unittest"])
def test_early_exit_leaves_an_incomplete_report(tmp_path, command):
    test = """import os, unittest
class T(unittest.TestCase):
    def test_a(self): pass
    def test_b(self): os._exit(0)
"""
    report = run_instrumented(tmp_path, {"test_it.py": test}, command, exit_code=0)
    assert (get_results(report), report.is_complete) == ({"test_it.py::T::test_a": "passed"}, False)


@pytest.mark.parametrize(
    "command",
    ["python -m unittest", "python test_calc.py; PYTHONPATH=. python -m unittest test_import"],
)
def test_unittest_results(tmp_path, command):
    report = run_instrumented(tmp_path, UNITTEST_FILES, command, exit_code=1)
    assert get_results(report) == {
        "test_calc.py": "skipped",
        "test_calc.py::T::test_zero": "passed",
        "test_calc.py::T::test_add": "assertion",
        "test_calc.py::T::test_div": "missing_name",
        "test_calc.py::T::test_skip": "skipped",
        "test_import.py": "missing_name",
    }


def test_unittest_runs_only_the_selection(tmp_path):
    selection = [results.TestSelector("test_calc.py", "test_zero")]
    report = run_instrumented(tmp_path, UNITTEST_FILES, "python test_calc.py", selection, 0)
    assert get_results(report) == {"test_calc.py::T::test_zero": "passed"}
