import subprocess
import sys

import pytest

from support.runners import require_program
from travis.traaviis.verification.syntax.broken_bodies import (
    BROKEN_BODY_MESSAGE,
    break_changed_bodies,
)

JAVASCRIPT_CALLS = "console.log(a.old(), a.TABLE, a.LIMIT); a.added()"
# By file name: the old code, the added code, the other files, and the command that runs them.
# Each program prints the old function's value, a value computed at load time, and the constant.
PROGRAMS = {
    "a.py": (
        "def old(): return 1\n",
        'LIMIT = 10\ndef added():\n    "Doc."\n    return 2\nTABLE = added()\n',
        {"main.py": "import a; print(a.old(), a.TABLE, a.LIMIT); a.added()"},
        [sys.executable, "main.py"],
    ),
    "a.cjs": (
        "exports.old = () => 1\n",
        "exports.LIMIT = 10\nexports.added = function () { 'use strict'\nreturn 2 }\n"
        "exports.TABLE = exports.added()\n",
        {"main.cjs": f"const a = require('./a.cjs'); {JAVASCRIPT_CALLS}"},
        ["node", "main.cjs"],
    ),
    "a.mts": (
        "export const old = (): number => 1\n",
        "export const LIMIT = 10, added = (): number => 2, TABLE = added()\n",
        {"main.mjs": f"import * as a from './a.mts'; setTimeout(() => {{ {JAVASCRIPT_CALLS} }})"},
        ["node", "main.mjs"],
    ),
    "a.go": (
        "package main\nfunc old() int { return 1 }\n",
        "const limit = 10\nfunc added() int { return 2 }\nvar table = added()\n",
        {"main.go": "package main\nfunc main() { println(old(), table, limit); added() }"},
        ["go", "run", "main.go", "a.go"],
    ),
    "a.rs": (
        "pub fn old() -> u8 { 1 }\n",
        "pub const LIMIT: u8 = 10;\npub fn added() -> u8 { #![allow(unused)] 2 }\n"
        "const fn two() -> u8 { 2 }\npub const TABLE: u8 = two();\n",
        {
            "main.rs": 'mod a; fn main() { println!("{} {} {}", '
            "a::old(), a::TABLE, a::LIMIT); a::added(); }"
        },
        ["sh", "-c", "rustc main.rs && ./main"],
    ),
}


@pytest.mark.parametrize(
    "path",
    [
        "a.py",
        pytest.param("a.cjs", marks=require_program("node")),
        pytest.param("a.mts", marks=require_program("node")),
        pytest.param("a.go", marks=require_program("go")),
        pytest.param("a.rs", marks=require_program("rustc")),
    ],
)
def test_broken_code_loads_and_only_the_new_function_fails(tmp_path, path):
    old, added, other_files, argv = PROGRAMS[path]
    (tmp_path / path).write_bytes(break_changed_bodies(path, old.encode(), (old + added).encode()))
    for name, content in other_files.items():
        (tmp_path / name).write_text(content)
    result = subprocess.run(argv, cwd=tmp_path, capture_output=True, text=True)
    assert "1 2 11\n" in result.stdout + result.stderr
    assert result.returncode and BROKEN_BODY_MESSAGE in result.stderr


@pytest.mark.parametrize(
    ("path", "old", "new"),
    [
        ("a.py", b"def f(a):return 'a'\n", b'def f(a):\n    """Doc."""\n    return "a"\n'),
        ("a.py", b"", b"__all__ = ['a']\nKEY = 'a'\nVALUE = TABLE[KEY]\n"),
        ("a.rs", b"", b"struct A;\n#[test]\nfn a() {}\n"),
        ("a.rb", b"", b"def a; end"),
    ],
)
def test_formatting_load_time_constants_types_and_tests_are_not_broken(path, old, new):
    assert break_changed_bodies(path, old, new) == new


def test_only_the_changed_function_of_a_javascript_module_wrapper_is_broken():
    template = b"define(function () {\nfunction a() { return 1 }\nfunction b() { return %d }\n})"
    lines = break_changed_bodies("a.js", template % 1, template % 2).decode().splitlines()
    assert [BROKEN_BODY_MESSAGE in line for line in lines] == [False, False, True, False]


def test_an_altered_constant_stays_in_range_and_distinct():
    old = b"package a\nconst B = 2\n"
    broken = break_changed_bodies("a.go", old, old + b"const A = 1\nconst C uint8 = 255\n")
    assert broken == old + b"const A = 3\nconst C uint8 = 254\n"
