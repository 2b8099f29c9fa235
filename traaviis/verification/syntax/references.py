"""List what a file refers to: the modules that it imports and its string literals."""

import posixpath
import re
from collections.abc import Collection, Iterator

from tree_sitter import Node

from travis.traaviis.verification.syntax.inline_tests import (
    collect_inline_test_nodes,
    list_item_prefix,
)
from travis.traaviis.verification.syntax.source import (
    FUNCTION_TYPES,
    STRING_TYPES,
    SourceFile,
    detect_language,
    get_field_text,
    get_qualified_name,
    get_text,
    list_operands,
    parse_source,
    split_string,
    walk_tree,
)
from travis.traaviis.verification.syntax.tokens import is_comment

_IMPORT_FUNCTIONS = frozenset(
    {"require", "import", "__import__", "import_module", "importlib.import_module"}
)
_JAVASCRIPT_EXTENSIONS = (".js", ".mjs", ".cjs", ".jsx", ".ts", ".mts", ".cts", ".tsx", ".json")
_PATH_ATTRIBUTE_PATTERN = re.compile(r'#\[path\s*=\s*"(.*)"\]')


def _walk_product_code(source: SourceFile) -> Iterator[Node]:
    test_nodes = collect_inline_test_nodes(source)

    def is_product_code(node: Node) -> bool:
        return node not in test_nodes and not is_comment(source, node)

    return filter(is_product_code, walk_tree(source.root, is_product_code))


def list_string_literals(path: str, content: bytes) -> list[str]:
    """Return the distinct strings in `content`, outside comments, docstrings and inline tests.

    Escapes and placeholders are left as written. The patterns of `//go:embed` are included.
    """
    strings = list[str]()
    for node in _walk_product_code(parse_source(path, content)) if detect_language(path) else ():
        if node.type in STRING_TYPES and node.is_named:
            strings.append(split_string(node)[2])
        elif node.type == "comment" and get_text(node).startswith("//go:embed "):
            strings += [pattern.strip('"`') for pattern in get_text(node).split()[1:]]
    return list(dict.fromkeys(strings))


def list_imports(path: str, content: bytes) -> list[str]:
    """Return the distinct modules that `content` imports outside its inline tests.

    | Language | Source | Result |
    |---|---|---|
    | Python | `from .a import b` | `.a`, and `.a.b` because `b` can be a module |
    | JavaScript | `import a from "./a.js"`, `require("b")` | `./a.js`, `b` |
    | Go | `import "example.com/a"` | `example.com/a` |
    | Rust | `use a::b;`, `mod c;` | `a`, `./c` |
    """
    if not detect_language(path):
        return []
    nodes = _walk_product_code(parse_source(path, content))
    return list(dict.fromkeys(name for node in nodes for name in _read_import(node) if name))


def _read_import(node: Node) -> list[str]:
    if (specifier := node.child_by_field_name("source")) or node.type == "import_spec":
        specifier = specifier or node.child_by_field_name("path")
        return [split_string(specifier)[2]] if specifier else []
    match node.type:
        case "import_statement" | "import_from_statement":
            module = get_field_text(node, "module_name")
            prefix = f"{module}." if module.strip(".") else module
            names = node.children_by_field_name("name")
            return [module, *(prefix + (get_field_text(n, "name") or get_text(n)) for n in names)]
        case "call" | "call_expression" if get_field_text(node, "function") in _IMPORT_FUNCTIONS:
            arguments = list_operands(node.child_by_field_name("arguments"))[:1]
            return [split_string(n)[2] for n in arguments if n.type in STRING_TYPES]
        case "use_declaration":
            return re.findall(r"\w+", get_field_text(node, "argument"))[:1]
        case "extern_crate_declaration":
            return [get_field_text(node, "name")]
        case "mod_item" if not node.child_by_field_name("body"):
            matches = (_PATH_ATTRIBUTE_PATTERN.match(get_text(n)) for n in list_item_prefix(node))
            paths = [match[1] for match in matches if match] or ["/".join(get_qualified_name(node))]
            return [f"./{paths[0]}"]
    return []


def resolve_imports(path: str, content: bytes, repository_paths: Collection[str]) -> set[str]:
    """Return the members of `repository_paths` that the file `path` can import directly.

    Search paths are unknown, so an absolute Python or Go import matches under any directory. A Go
    file also uses the other files of its package. JavaScript's path aliases are not resolved.
    """
    language, directory = detect_language(path), posixpath.dirname(path)
    names = list_imports(path, content)
    if language == "go":
        return {
            candidate
            for candidate in repository_paths
            if candidate.endswith(".go") and not candidate.endswith("_test.go")
            if (package := posixpath.dirname(candidate)) == directory
            or any(name.endswith(f"/{package}") for name in names)
        } - {path}
    relative_paths, suffixes = set[str](), list[str]()
    for name in names:
        if language == "python" and not name.startswith("."):
            suffixes += [f"/{candidate}" for candidate in _list_python_paths(name)]
        elif name.startswith("."):
            relative_paths.update(_list_relative_paths(path, name))
    paths = {posixpath.normpath(posixpath.join(directory, path)) for path in relative_paths}
    suffix_tuple = tuple(suffixes)
    return {
        candidate
        for candidate in repository_paths
        if candidate in paths or f"/{candidate}".endswith(suffix_tuple)
    } - {path}


def _list_python_paths(module: str) -> list[str]:
    """Return the files that importing the dotted name `module` can run."""
    parts = module.split(".")
    packages = ["/".join(parts[:length]) for length in range(1, len(parts) + 1)]
    return [f"{packages[-1]}.py", *(posixpath.join(package, "__init__.py") for package in packages)]


def _list_relative_paths(path: str, name: str) -> list[str]:
    """Return the files, relative to the directory of `path`, that the import `name` can mean."""
    match detect_language(path):
        case "python":
            module = name.lstrip(".")
            prefix = "../" * (len(name) - len(module) - 1)
            return [prefix + candidate for candidate in _list_python_paths(module)]
        case "rust":
            stem = posixpath.basename(path).removesuffix(".rs")
            suffixes = ("", ".rs", "/mod.rs")
            return [f"{root}/{name}{suffix}" for root in (".", stem) for suffix in suffixes]
    stems = (name, f"{name}/index", re.sub(r"\.[cm]?jsx?$", "", name))
    return [name, *(stem + extension for stem in stems for extension in _JAVASCRIPT_EXTENSIONS)]


def list_signature_names(path: str, content: bytes) -> list[str]:
    """Return the names of the functions and methods in `content`, and those in their parameters."""
    if not detect_language(path):
        return []
    return [
        get_text(node)
        for function in walk_tree(parse_source(path, content).root)
        if function.type in FUNCTION_TYPES
        for field_name in ("name", "parameters")
        for field in function.children_by_field_name(field_name)
        for node in walk_tree(field)
        if node.type.endswith("identifier")
    ]
