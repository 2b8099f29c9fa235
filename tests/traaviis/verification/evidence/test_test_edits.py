import pytest

from travis.traaviis.verification.evidence.file_changes import FileChange
from travis.traaviis.verification.evidence.test_edits import is_empty, is_extension
from travis.traaviis.verification.syntax.definitions import list_test_definitions

PYTHON = "from calc import add\ndef test_a():\n    assert add(1, 1) == 2\n"
JAVASCRIPT = "import {add} from './calc.js';\ntest('a', () => add(1));\n"


@pytest.mark.parametrize(
    ("path", "old", "new", "is_expected"),
    [
        ("test_a.py", PYTHON, f"{PYTHON}def test_b():\n    assert add(0, 0) == 0\n", True),
        ("test_a.py", PYTHON, PYTHON.replace("import add", "import add, div"), True),
        ("test_a.py", PYTHON, PYTHON.replace("== 2", "== 0"), False),
        ("test_a.py", PYTHON, f"{PYTHON}add = lambda a, b: 2\n", False),
        ("test_a.py", PYTHON, f"{PYTHON}from calc import div as add\n", False),
        ("a.test.js", JAVASCRIPT, f"{JAVASCRIPT}test('b', () => {{ add(2) }});\n", True),
        ("a.test.js", JAVASCRIPT, f"{JAVASCRIPT}test('b', () => add(2)); patch();\n", False),
        ("a.test.js", JAVASCRIPT, JAVASCRIPT.replace("calc", "copy"), False),
    ],
)
def test_extension_cannot_affect_the_existing_tests(path, old, new, is_expected):
    change = FileChange(path, "modified", "test", old.encode(), new.encode())
    assert is_extension(change) == is_expected


@pytest.mark.parametrize(
    ("path", "content", "is_expected"),
    [
        ("test_a.py", "@mark.parametrize('a', make())\ndef test_a(a):\n    pass\n", True),
        ("test_a.py", PYTHON, False),
        ("a.test.js", "test('a', async () => {});", True),
        ("a.test.js", JAVASCRIPT, False),
        ("a_test.go", "package a\nfunc TestA(t *testing.T) {}\n", True),
    ],
)
def test_empty_body_is_detected(path, content, is_expected):
    [definition] = list_test_definitions(path, content.encode())
    assert is_empty(definition) == is_expected
