import pytest

from travis.traaviis.verification.syntax.definitions import list_test_definitions


@pytest.mark.parametrize(
    ("path", "content", "expected"),
    [
        (
            "a.py",
            b"def helper():\n    '>>> helper()'\n"
            b"class TestA:\n    @skip\n    def test_b(self): ...\n",
            [((), "helper", 2, 2), (("TestA",), "test_b", 4, 5)],
        ),
        (
            "a.ts",
            b"describe('a', () => {\n  it.each([1])('b %d', () => {\n    run('c', () => {})\n"
            b"  })\n})\nt.skip('it\\'s', function () {})\nprocess.on('exit', () => {})\n",
            [(("a",), "b %d", 2, 4), ((), "it's", 6, 6)],
        ),
        (
            "a_test.go",
            b"package a\nfunc TestMain(m *M) {}\nfunc TestA(t *T) {\n}\nfunc Testify() {}\n",
            [((), "TestA", 3, 4)],
        ),
        (
            "a.rs",
            b"/// ```\n/// f();\n/// ```\nfn f() {}\n"
            b"mod tests {\n#[tokio::test]\nasync fn a() {}\n}\n",
            [((), "f", 1, 3), (("tests",), "a", 6, 7)],
        ),
        ("a.rb", b"def test_a; end", []),
    ],
)
def test_definitions_have_a_scope_a_name_and_a_line_range(path, content, expected):
    definitions = list_test_definitions(path, content)
    assert [(d.scope, d.name, d.start_line, d.end_line) for d in definitions] == expected


def test_tokens_ignore_the_name_and_formatting_but_not_decorators():
    original, renamed, skipped = list_test_definitions(
        "a.py",
        b"def test_a(): assert f('a')==1\n"
        b'def test_b():\n    assert f("a") == 1  # Comment\n'
        b"@skip\ndef test_c(): assert f('a')==1\n",
    )
    assert original.tokens == renamed.tokens != skipped.tokens
