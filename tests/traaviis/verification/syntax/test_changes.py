import ast
import inspect
import random
import textwrap

import pytest

from travis.traaviis.verification.syntax.broken_bodies import break_changed_bodies
from travis.traaviis.verification.syntax.changes import (
    apply_code_changes,
    has_same_code,
    has_same_comments,
    has_same_product_code,
    revert_code_changes,
)
from travis.traaviis.verification.syntax.definitions import list_test_definitions
from travis.traaviis.verification.syntax.mutants import generate_mutants
from travis.traaviis.verification.syntax.references import list_string_literals, resolve_imports

RUST_TESTS = (
    b"#[cfg(test)]\nmod tests {\n    #[test]\n    fn adds() { assert_eq!(add(), %d); }\n}\n"
)
DOCTEST = b'def add(a, b):\n    """\n    >>> add(2, 3)\n    %s\n    """\n    return a %s b\n'


@pytest.mark.parametrize(
    ("path", "old", "new"),
    [
        ("a.py", b"f('a',b)", b'f(\n    "a",  # noqa\n    b,\n)\n'),
        ("a.py", b"x = a + \\\n b", b"x = (\n    a\n    + b\n)\n"),
        ("a.py", b"x = 'a' f'{b+1}'", b'x = f"a{b + 1}"'),
        ("a.py", b"def f():\n  return 1, 2", b'def f():\n    """Doc."""\n    return (1, 2)'),
        ("a.py", b"lazy import a\n", b"# Comment\nlazy import a\n"),
        ("a.js", b"f(a => `${g('b')}`, {'c': 1})", b'f((a) => `${g("b")}`, { c: 1, });'),
        ("a.ts", b"type A = B | C", b"// @ts-ignore\ntype A =\n  | B\n  | C;"),
        ("a.tsx", b"f(<a>b c</a>)", b"f(\n  <a>\n    b c\n  </a>,\n);"),
        ("a.go", b"package a\nfunc f() { g(); h() }\n", b"package a\nfunc f() {\ng()\nh()\n}\n"),
        ("a.rs", b"fn f() { g(|a| a) }", b"#[allow(unused)]\nfn f() { g(|a| { a },) }"),
    ],
)
def test_formatting_comments_and_suppressions_are_not_code(path, old, new):
    assert has_same_code(path, old, new)


@pytest.mark.parametrize(
    ("path", "old", "new"),
    [
        ("a.py", b"if a:\n    b()\n    c()\n", b"if a:\n    b()\nc()\n"),
        ("a.py", b"(a + b) * c", b"a + b * c"),
        ("a.py", b"x = (a,)", b"x = (a)"),
        ("a.py", b"x[a,]", b"x[a]"),
        ("a.py", b"(a,) = b", b"(a) = b"),
        ("a.py", b"assert (a, 'b')", b"assert a, 'b'"),
        ("a.py", b"x = 'a # b'", b"x = 'a # c'"),
        ("a.py", b"x = f'{a}'", b"x = '{a}'"),
        ("a.py", b"x = r'\\n'", b"x = '\\n'"),
        ("a.py", b"f'{g()}'", b"f'{h()}'"),
        ("a.js", b"function f() { return a }", b"function f() { return\na }"),
        ("a.js", b"x = [a,,]", b"x = [a,]"),
        ("a.js", b"f((a, b))", b"f(a, b)"),
        ("a.go", b"package a\n//go:embed a\nvar a T\n", b"package a\n//go:embed b\nvar a T\n"),
        ("a_test.go", b"func Example() {\n// Output: 1\n}\n", b"func Example() {\n}\n"),
        ("a.rs", b"fn f() { a }", b"fn f() { a; }"),
        ("a.rb", b"a # b", b"a # c"),
    ],
)
def test_a_change_of_meaning_is_code(path, old, new):
    assert not has_same_code(path, old, new)


def test_comments_are_compared_without_whitespace():
    assert has_same_comments("a.py", b"a=1 #b", b"a = 1  # b")
    assert not has_same_comments("a.py", b"a = 1", b"a = 1  # noqa")


@pytest.mark.parametrize(
    ("path", "old", "new", "expected"),
    [
        ("a.py", b"import a\nb = 1\n", b"import a  # noqa\nb = 2\n", b"import a\nb = 2\n"),
        ("a.py", b"# mypy: strict\na = 1  # b\n", b"a = 2\n", b"# mypy: strict\na = 2  # b\n"),
        ("a.py", b"a = 1\n# b\nb = 2\n", b"a = 1\n", b"a = 1\n"),
        ("a.py", b"", b"#!/bin/python\n# ruff: noqa\na = 1\n", b"#!/bin/python\na = 1\n"),
        ("a.py", DOCTEST % (b"5", b"-"), DOCTEST % (b"6", b"*"), DOCTEST % (b"5", b"*")),
        ("a.py", b"class A:\n    pass\n", b'class A:\n    "Doc."\n', b'class A:\n    ""\n'),
        ("a.ts", b"f(1)\n", b"// @ts-ignore\nf(2) /* a */\n", b"f(2)\n"),
        (
            "a.go",
            b"package a\nvar a = 1\n",
            b"package a\nvar a = 2 //nolint\n",
            b"package a\nvar a = 2\n",
        ),
        (
            "a.rs",
            b"#![deny(unused)]\n/// Old.\nfn add() { 1 }\n" + RUST_TESTS % 5,
            b"/// New.\n#[allow(unused)]\nfn add() { 2 }\n" + RUST_TESTS % 6,
            b"#![deny(unused)]\n/// Old.\nfn add() { 2 }\n" + RUST_TESTS % 5,
        ),
        ("a.rb", b"a # b", b"c # d", b"c # d"),
    ],
)
def test_applying_code_changes_retains_everything_else(path, old, new, expected):
    assert apply_code_changes(path, old, new) == expected


@pytest.mark.parametrize(
    ("path", "old", "new", "expected"),
    [
        ("a.py", b"", b"a = typing.cast(int, b or c) * 2", b"a = (b or c) * 2"),
        (
            "a.py",
            b"",
            b"from typing import cast\ncast(A, cast(B, c))",
            b"from typing import cast\nc",
        ),
        ("a.py", b"", b"from sql import cast\ncast(a, Text)", None),
        ("a.py", b"typing.cast(int, a)", b"typing.cast(int, b)", None),
        ("a.py", b"", b"warnings.simplefilter('ignore', A)", b"None"),
        ("a.py", b"", b"warnings.simplefilter('error')", None),
        ("a.ts", b"", b"f(a.b!.c as any, d as const);", b"f(a.b.c, d as const);"),
    ],
)
def test_new_suppression_in_code_is_not_a_code_change(path, old, new, expected):
    assert apply_code_changes(path, old, new) == (expected or new)


def test_a_moved_line_keeps_its_suppression():
    old, new = b"a()  # noqa\nb()\nc()\n", b"b()\nc()\na()  # noqa\n"
    assert apply_code_changes("a.py", old, new) == new


def test_a_new_definition_keeps_its_prose_but_not_its_examples():
    prose = b"/// Adds.\npub fn add() {}\n"
    assert apply_code_changes("a.rs", b"", prose) == prose
    assert b">>>" not in apply_code_changes("a.py", b"", DOCTEST % (b"5", b"+"))


def test_reverting_code_changes_retains_the_new_tests():
    old, new = b"fn add() { 1 }\n", b"fn add() { 2 }\n" + RUST_TESTS % 2
    assert revert_code_changes("a.rs", old, new) == old + b"\n" + RUST_TESTS % 2
    old, new = b"def add(a, b):\n    return a - b\n", DOCTEST % (b"5", b"+")
    assert revert_code_changes("a.py", old, new) == DOCTEST % (b"5", b"-")


@pytest.mark.parametrize(
    ("path", "tests"),
    [("a.rs", RUST_TESTS % 1), ("a.js", b"if (import.meta.vitest) { it('a', () => {}) }\n")],
)
def test_inline_tests_are_code_but_not_product_code(path, tests):
    assert not has_same_code(path, b"", tests)
    assert has_same_product_code(path, b"", tests)
    assert apply_code_changes(path, b"", tests) == b""


def test_comments_of_a_real_module_are_removed_and_restored():
    content = inspect.getsource(textwrap).encode()
    stripped = apply_code_changes("a.py", b"", content)
    restored = apply_code_changes("a.py", content, stripped)
    assert not has_same_comments("a.py", content, stripped)
    assert has_same_comments("a.py", content, restored)
    assert ast.dump(ast.parse(restored)) == ast.dump(ast.parse(content))


@pytest.mark.parametrize("path", ["a.py", "a.js", "a.ts", "a.go", "a.rs"])
def test_malformed_input_raises_no_error(path):
    generator = random.Random(path)
    fragments = [
        *b"def fn func function lambda class mod const if not return import it 0x 0b_ 1".split(),
        *b"( ) { } [ ] : ; , = => + ! ' \" ` # // /// /* */ \\ #[test] f' \xff \0 >>> . a".split(),
        *(b"\n", b"\r\n", b"\n    ", b"f() ", b'"""', b"def f():", b"fn f() {", b"it('a', () => {"),
    ]
    for _ in range(50):
        old, new = (b" ".join(generator.choices(fragments, k=25)) for _ in range(2))
        assert has_same_code(path, old, new) == has_same_code(path, new, old)
        for function in (apply_code_changes, revert_code_changes, break_changed_bodies):
            assert isinstance(function(path, old, new), bytes)
        assert all(mutant.line >= 1 for mutant in generate_mutants(path, old, new))
        assert all(test.start_line <= test.end_line for test in list_test_definitions(path, new))
        assert all(isinstance(text, str) for text in list_string_literals(path, new))
        assert resolve_imports(path, new, []) == set()


def test_deep_nesting_does_not_overflow_the_stack():
    content = b"x = " + b"[" * 3000 + b"]" * 3000
    assert has_same_code("a.js", content, content + b";")
