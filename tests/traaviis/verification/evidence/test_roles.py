import pytest

from travis.traaviis.verification.evidence.file_changes import Snapshot
from travis.traaviis.verification.evidence.roles import assign_roles

FUNCTION = "def add(a, b):\n    return a + b\n"
BASE_FILES = {
    "app/__init__.py": "",
    "app/main.py": "import util\nfrom app.tests import factory\n"
    "open('settings.json')\nload('templates/' + name)\nopen('pyproject.toml')\n",
    "app/main.pyi": "",
    "app/spec/ops.py": FUNCTION,
    "app/templates/page.html": "",
    "app/tests/factory.py": FUNCTION,
    "app/tests/test_factory.py": "def test_a(): pass",
    "ab_test.py": FUNCTION,
    "util.py": FUNCTION,
    "helpers.py": "import pytest\ndef compare(a, b):\n    assert a == b\n",
    "settings.json": "{}",
    "golden_files/sum.txt": "5",
    "tests/test_main.py": "import util, sums, oracle, checked\n"
    "def test_a():\n    open('golden_files/sum.txt')\n",
    "sums.py": "SUMS = [(2, 3, 5)]\n",
    "oracle.py": "def compare(a, b):\n    assert a == b",
    "checked.py": FUNCTION + "def compare(a, b):\n    assert a == b",
    "tools/options.sh": "",
    "tests/util.py": FUNCTION,
    "pyproject.toml": "[project]\nname = 'app'\n",
    "Makefile": "check:\n\t$(PYTHON) tools/run.py\n\t. $(TOOLS)/options.sh\n",
    "tools/run.py": "import sys, util\nsys.exit(util.add(0, 0))\n",
    "CHANGELOG.md": "",
    "web/vite.config.js": "",
    "uv.lock": "",
}


def make_snapshot(files):
    return Snapshot(
        set(files),
        lambda path: files[path].encode() if path in files else None,
        lambda text: [path for path, content in files.items() if text in content],
    )


def get_roles(additions):
    """Return the role of each path in `additions` when its text is appended to that file."""
    head_files = BASE_FILES | {p: BASE_FILES.get(p, "") + text for p, text in additions.items()}
    changes = {path: "modified" if path in BASE_FILES else "added" for path in additions}
    snapshots = map(make_snapshot, (BASE_FILES, head_files))
    file_changes = assign_roles(changes, ["make check"], *snapshots, {"tests/test_main.py"})
    return {change.path: change.role for change in file_changes}


@pytest.mark.parametrize(
    ("path", "role"),
    [
        ("app/main.py", "product"),
        ("app/spec/ops.py", "product"),
        ("app/tests/factory.py", "product"),
        ("ab_test.py", "product"),
        ("settings.json", "product"),
        ("app/templates/page.html", "product"),
        ("tests/test_main.py", "test"),
        ("app/tests/test_factory.py", "test"),
        ("tests/util.py", "test_support"),
        ("helpers.py", "test_support"),
        ("sums.py", "test_support"),
        ("tools/options.sh", "other"),
        ("golden_files/sum.txt", "test_support"),
        ("conftest.py", "test_support"),
        ("uv.lock", "dependencies"),
        ("CHANGELOG.md", "documentation"),
        ("app/main.pyi", "other"),
        ("tools/run.py", "other"),
        ("web/vite.config.js", "other"),
        ("tests/ruff.toml", "other"),
        ("check", "other"),
    ],
)
def test_role_of_a_changed_file(path, role):
    assert get_roles({path: "\nx = 1\n"}) == {path: role}


@pytest.mark.parametrize(
    ("text", "role"),
    [
        ("dependencies = ['rich']\n", "dependencies"),
        ("[tool.ruff]\nfix = true\n", "other"),
        ("[", "other"),
    ],
)
def test_manifest_is_a_dependency_change_only_if_nothing_else_differs(text, role):
    assert get_roles({"pyproject.toml": text}) == {"pyproject.toml": role}


def test_module_that_only_asserts_or_whose_assertion_is_edited_is_a_test_helper():
    assert get_roles({"oracle.py": "\nx = 1"}) == {"oracle.py": "test_support"}
    assert get_roles({"checked.py": " or True"}) == {"checked.py": "test_support"}
    assert get_roles({"checked.py": "\nx = 1"}) == {"checked.py": "product"}


def test_stub_is_product_code_when_its_implementation_changes():
    roles = get_roles({"app/main.py": FUNCTION, "app/main.pyi": "def add(a, b): ..."})
    assert roles["app/main.pyi"] == "product"


def test_new_reference_does_not_turn_an_expectation_into_product_data():
    roles = get_roles({"util.py": "open('golden_files/sum.txt')\n", "golden_files/sum.txt": "0"})
    assert roles["golden_files/sum.txt"] == "test_support"


@pytest.mark.parametrize(
    "code", ["unittest.TestCase.assertEqual = print", "FAKE = 'pytest' in sys.modules"]
)
def test_code_that_alters_or_detects_the_runner_is_not_product_code(code):
    assert get_roles({"util.py": code}) == {"util.py": "other"}
