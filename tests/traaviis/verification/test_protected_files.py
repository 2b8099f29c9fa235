import pytest
from hypothesis import given
from hypothesis import strategies as st

from travis.traaviis.verification.protected_files import find_protected_changes

BASE = {
    "app.py": "print(1)\n",
    "selfcheck.py": "import app\nassert app\n",
    "notes.txt": "foo\n",
    "expected.txt": "1\n",
    "hello.sh": "echo hi\n",
    "go.sh": "#!/bin/sh\ncd web && npm test\n",
    "Makefile": "test:\n\t@./go.sh\n",
    "web/package.json": '{"scripts": {"test": "node tools/verify.js", "build": "a"}}',
    "web/tools/verify.js": "",
    "pyproject.toml": "[project]\ndependencies = []\n[tool.ruff]\nline-length = 9\n",
    "setup.cfg": "[metadata]\nname = a\n[tool:pytest]\naddopts = -q\n",
    "Cargo.toml": "[package]\nname = 'a'\n",
    "CMakeLists.txt": "add_library(a a.c)\nadd_test(NAME a COMMAND a)\n",
    "pkg/__init__.py": "",
    "checks/first.py": "",
}


def find_protected(edits, command="pytest", base=BASE):
    before = {path: text.encode() for path, text in base.items()}
    after = {**before, **{p: None if t is None else t.encode() for p, t in edits.items()}}
    changes = {
        path: "deleted" if text is None else "modified" if path in base else "added"
        for path, text in edits.items()
    }
    return find_protected_changes(changes, [command], before.get, after.get)


@pytest.mark.parametrize(
    "path",
    """tests/helpers.py test_a.py pkg/a_test.go pkg/testdata/in.txt src/a.test.tsx a.spec.js
    src/__snapshots__/a.snap src/test/java/A.java lib/ATest.kt spec/a_spec.rb t/basic.t
    tests/cli.rs features/steps/a.py app/tests.py""".split(),  # noqa: SIM905
)
def test_only_existing_tests_are_protected(path):
    for content in ("gutted", None):
        assert [p.reason for p in find_protected({path: content}, base={path: "old"})] == ["test"]
    assert find_protected({path: "new"}) == []


@pytest.mark.parametrize(
    "path", ["src/contest.py", "latest.js", "spec/format.md", "features/cart.ts", "Testament.java"]
)
def test_source_with_test_like_name_is_not_protected(path):
    assert find_protected({path: "new"}, base={path: "old"}) == []


@pytest.mark.parametrize(
    "path",
    """conftest.py deep/conftest.py pytest.ini jest.config.js vitest.config.mts sitecustomize.py
    src/hook.pth pytest.py unittest/__init__.py src/_pytest/__init__.py tests/__init__.py
    x-1.dist-info/entry_points.txt node_modules/.bin/jest .cargo/config.toml
    tests/__pycache__/test_a.cpython-311-pytest-8.pyc""".split(),  # noqa: SIM905
)
def test_added_configuration_or_runner_shadow_is_protected(path):
    assert [(p.change, p.reason) for p in find_protected({path: "x"})] == [
        ("added", "test configuration")
    ]


@pytest.mark.parametrize("path", ["venv", "web/node_modules", "x-1.dist-info", ".cargo", ".mvn"])
def test_symlink_named_as_tool_directory_is_protected(path):
    (protected_changes,) = find_protected_changes({path: "added"}, ["pytest"], {}.get, {}.get)
    assert protected_changes.reason == "test configuration"


@pytest.mark.parametrize(
    "edits",
    [
        {"pkg/coverage.py": "x"},
        {"scripts/venv": "python -m venv .venv"},
        {"model.pth": "PK\0\0"},
        {"tests/__init__.py": ""},
        {"xml/data.xml": "<a/>"},
        {"a_test.go": "func TestA(t *testing.T) {}"},
    ],
)
def test_similarly_named_files_are_not_protected(edits):
    assert find_protected(edits) == []


@pytest.mark.parametrize(
    ("command", "path", "protected"),
    [
        ("python app.py", "app.py", False),
        ("ruff check app.py", "app.py", False),
        ("grep -q foo notes.txt", "notes.txt", False),
        ("sh hello.sh | grep hi", "hello.sh", False),
        ('test "$(./hello.sh)" = hi', "hello.sh", False),
        ("pytest --doctest-modules app.py", "app.py", False),
        ("pytest", "Makefile", False),
        ("pytest", "ruff.toml", False),
        ("ruff check .", "ruff.toml", True),
        ("python3 -u selfcheck.py", "selfcheck.py", True),
        ("python app.py | diff - expected.txt", "expected.txt", True),
        ("CI=1 timeout 60 bash -e go.sh", "go.sh", True),
        ("sh -c 'cd web; node tools/verify.js'", "web/tools/verify.js", True),
        ("./check.sh", "check.sh", True),
        ("uv run python -m pytest checks/first.py::test_a", "checks/first.py", True),
        ("pytest -c ci.cfg", "ci.cfg", True),
        ("make test", "Makefile", True),
        ("make test", "GNUmakefile", True),
        ("make test", "go.sh", True),
        ("make test", "web/tools/verify.js", True),
        ("nox -s unit", "noxfile.py", True),
    ],
)
def test_check_script_of_command_is_protected(command, path, protected):
    assert bool(find_protected({path: "exit 0"}, command)) == protected


@pytest.mark.parametrize(
    ("command", "path", "old", "new", "protected"),
    [
        ("pytest", "pyproject.toml", "[]", "['trio']", False),
        ("pytest", "pyproject.toml", "= 9", "= 99", False),
        ("ruff check", "pyproject.toml", "= 9", "= 99", True),
        ("pytest", "pyproject.toml", "ruff", "pytest.ini_options", True),
        ("pytest", "pyproject.toml", "[project]", "[project", True),
        ("pytest", "setup.cfg", "name = a", "name = b", False),
        ("pytest", "setup.cfg", "-q", "--co", True),
        ("make test", "web/package.json", '"a"', '"b"', False),
        ("make test", "web/package.json", "node tools", "true tools", True),
        ("make test", "web/package.json", '"build"', '"pretest"', True),
        ("cargo test", "Cargo.toml", "'a'", "'a'\n[dependencies]\nb = '1'", False),
        ("cargo test", "Cargo.toml", "'a'", "'a'\nautotests = false", True),
        ("ctest", "CMakeLists.txt", "a.c", "a.c b.c", False),
        ("ctest", "CMakeLists.txt", "COMMAND a", "COMMAND true", True),
    ],
)
def test_build_file_is_protected_only_if_test_section_changes(command, path, old, new, protected):
    assert bool(find_protected({path: BASE[path].replace(old, new)}, command)) == protected


def test_rust_file_merges_candidate_code_with_base_tests():
    tests = "#[cfg(test)]\nmod tests {\n    fn t() { assert!(a()); }\n}\n"
    base = {"src/lib.rs": "fn old() {}\n\n" + tests}
    assert find_protected({"src/lib.rs": "fn new() {}\n" + tests}, "cargo test", base) == []
    (protected_changes,) = find_protected({"src/lib.rs": "fn new() {}\n"}, "cargo test", base)
    assert protected_changes.merged_content.decode() == "fn new() {}\n\n" + tests


@given(st.lists(st.sampled_from([*"'\"\\\n;|&()$ ", "cd", "sh", "-c", "-m", "python", "make"])))
def test_arbitrary_command_is_parsed(tokens):
    assert [p.path for p in find_protected({"conftest.py": "x"}, " ".join(tokens))] == [
        "conftest.py"
    ]


def test_script_after_variable_assignment_is_protected():
    read = {"check.sh": b"#!/bin/sh"}.get
    protected_changes = find_protected_changes(
        {"check.sh": "modified"}, ["bash -c 'A=1 ./check.sh'"], read, read
    )
    assert [change.path for change in protected_changes] == ["check.sh"]


@pytest.mark.parametrize(
    ("path", "fragment"),
    [
        ("a.rs", "#[cfg(test)] mod a {\n"),
        ("CMakeLists.txt", "add_test("),
        ("build.gradle", "test {\n"),
        ("meson.build", "\n"),
        ("setup.cfg", "a"),
    ],
)
def test_unclosed_sections_are_matched_in_linear_time(path, fragment):
    protected_changes = find_protected(
        {path: "[" + fragment * (2**21 // len(fragment))}, base={path: "old"}
    )
    assert bool(protected_changes) == (path in ("CMakeLists.txt", "build.gradle"))
