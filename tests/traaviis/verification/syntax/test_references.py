import pytest

from travis.traaviis.verification.syntax.references import (
    list_imports,
    list_string_literals,
    resolve_imports,
)


@pytest.mark.parametrize(
    ("path", "content", "expected_imports", "expected_paths"),
    [
        (
            "src/app/ui/a.py",
            b"lazy import os\nfrom app.spec import ops as b\nfrom .. import c\n# import d\n",
            ["os", "app.spec", "app.spec.ops", "..", "..c"],
            {"src/app/__init__.py", "src/app/spec/ops.py", "src/app/c.py"},
        ),
        (
            "src/a.ts",
            b"import b from './b.js'\nexport * from '../lib'\nrequire('./c.json'); import('d')\n",
            ["./b.js", "../lib", "./c.json", "d"],
            {"src/b.ts", "lib/index.js", "src/c.json"},
        ),
        (
            "a.go",
            b'package a\nimport (\n"fmt"\nb "example.com/a/util"\n)\n',
            ["fmt", "example.com/a/util"],
            {"b.go", "util/c.go"},
        ),
        (
            "src/lib.rs",
            b'use serde::A;\nmod b;\n#[path = "x.rs"]\nmod c;\n#[cfg(test)]\nmod tests;\n',
            ["serde", "./b", "./x.rs"],
            {"src/b/mod.rs", "src/x.rs"},
        ),
    ],
)
def test_imports_resolve_to_repository_paths(path, content, expected_imports, expected_paths):
    unrelated_paths = {"d.py", "src/d.ts", "util/c_test.go", "other/d.go", "src/tests.rs"}
    assert list_imports(path, content) == expected_imports
    assert (
        resolve_imports(path, content, {path, *expected_paths, *unrelated_paths}) == expected_paths
    )


@pytest.mark.parametrize(
    ("path", "content"),
    [
        ("a.py", b'"""Doc."""\nopen(r"a.json")  # "b"\n'),
        ("a.ts", b"const a: string = read(`a.json`)"),
        ("a.go", b"package a\n//go:embed a.json\nvar a string\n"),
        ("a.rs", b'const A: &str = include_str!(r#"a.json"#);\n#[test]\nfn b() { f("b"); }'),
    ],
)
def test_string_literals_come_only_from_product_code(path, content):
    assert list_string_literals(path, content) == ["a.json"]
