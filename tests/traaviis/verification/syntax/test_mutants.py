import inspect
import textwrap

import pytest

from travis.traaviis.verification.syntax.mutants import apply_mutant, generate_mutants
from travis.traaviis.verification.syntax.source import parse_source


@pytest.mark.parametrize(
    ("path", "content", "expected"),
    [
        (
            "a.py",
            b"def f(a: int | None):\n    'Doc.'\n    if not a: g('message')\n    return[a+-1]\n",
            {("not a", "a"), ("g('message')", "pass"), ("+", "-"), ("1", "2"), ("[a+-1]", "None")},
        ),
        (
            "a.ts",
            b"function f(a: 1 | 2) { if (a < b && true) g('a' + b) }",
            {
                ("<", "<="),
                ("&&", "||"),
                ("true", "false"),
                ("a < b && true", "!(a < b && true)"),
                ("g('a' + b)", "void 0"),
            },
        ),
        (
            "a.go",
            b'package a\nimport "b"\nfunc f(a [2]int) string { if a == b { g() }; return "c" }\n',
            {("==", "!="), ("g()", "if false { g() }"), ('"c"', '"XXc"')},
        ),
        (
            "a.rs",
            b"fn f() -> u8 { a.0 * 255u8 }\n#[test]\nfn b() { g(1); }",
            {("*", "/"), ("255u8", "254u8")},
        ),
    ],
)
def test_values_and_operators_are_mutated_but_not_types_messages_or_tests(path, content, expected):
    mutants = generate_mutants(path, b"", content)
    assert {(mutant.original, mutant.replacement) for mutant in mutants} == expected
    assert not any(parse_source(path, apply_mutant(content, m)).root.has_error for m in mutants)


def test_only_lines_whose_tokens_changed_are_mutated():
    old = b"a = f(1,2)\nb = c and d and e\nf = 3\n"
    new = b"a = f(\n    1,\n    2,\n)\nb = c and d\nf = 3  # Comment\ng = 4\n"
    assert [mutant.line for mutant in generate_mutants("a.py", old, new)] == [5, 7]


def test_each_line_is_mutated_once_before_any_is_mutated_twice():
    mutants = generate_mutants("a.py", b"", b"a = 1 + 2\nb = 3\n")
    assert [mutant.line for mutant in mutants] == [1, 2, 1, 1]


def test_every_mutant_of_a_real_module_compiles():
    content = inspect.getsource(textwrap).encode()
    mutants = generate_mutants("a.py", b"", content)
    assert len(mutants) > 100
    for mutant in mutants:
        compile(apply_mutant(content, mutant), "a.py", "exec")
