"""Break the code that a change adds, to learn whether a test runs it or only names it."""

from collections import Counter
from collections.abc import Iterator

from tree_sitter import Node

from travis.traaviis.verification.syntax.inline_tests import collect_inline_test_nodes
from travis.traaviis.verification.syntax.literals import alter_literal, parse_integer
from travis.traaviis.verification.syntax.source import (
    FUNCTION_TYPES,
    Edit,
    SourceFile,
    apply_edits,
    detect_language,
    get_field_text,
    get_qualified_name,
    get_text,
    list_operands,
    parse_source,
    walk_tree,
)
from travis.traaviis.verification.syntax.tokens import normalize_tokens

BROKEN_BODY_MESSAGE = "travis: this body was broken on purpose"

# Each statement is conditional, so the original body stays reachable and its imports stay in use.
# Except in Rust, the condition is that no module is being loaded.
_PYTHON_IS_IMPORTING = (
    '"<frozen importlib._bootstrap>" in [_entry[0].f_code.co_filename for _entry in '
    '__import__("traceback").walk_stack(__import__("sys")._getframe())]'
)
# The frames of Node's, Jest's and Vitest's module loaders. This is valid TypeScript too.
_JAVASCRIPT_STATEMENT = (
    "{ const limit = Object(Error).stackTraceLimit; Object(Error).stackTraceLimit = 500; "
    f'const error = new Error("{BROKEN_BODY_MESSAGE}"); Object(Error).stackTraceLimit = limit; '
    r"if (!/at (\S+\.)?require(Module)? \(|at ModuleJob\w*\.run|runInlinedModule|\.runModule /"
    '.test("" + error.stack)) throw error; }'
)
_FAILING_STATEMENTS = {
    "python": f'assert {_PYTHON_IS_IMPORTING}, "{BROKEN_BODY_MESSAGE}"',
    "javascript": _JAVASCRIPT_STATEMENT + ";",
    "go": (
        "for depth := 0; ; depth++ { pc, _, _, ok := travisRuntime.Caller(depth); "
        f'if !ok {{ panic("{BROKEN_BODY_MESSAGE}") }}; '
        "name := travisRuntime.FuncForPC(pc).Name(); "
        'if name == "runtime.doInit" || name == "runtime.doInit1" { break } };'
    ),
    "rust": f'if true {{ panic!("{BROKEN_BODY_MESSAGE}"); }}',
}
# What precedes and follows a body that is an expression.
_FAILING_WRAPPERS = {
    "python": ("(", f") if {_PYTHON_IS_IMPORTING} else 1 // 0"),
    "javascript": (f"((() => {_JAVASCRIPT_STATEMENT})(), ", ")"),
    "rust": (f"{{ {_FAILING_STATEMENTS['rust']} ", " }"),
}
# The fields for the name and the value of each kind of constant.
_CONSTANT_FIELDS = {
    "assignment": ("left", "right"),
    "assignment_expression": ("left", "right"),
    "field_definition": ("property", "value"),
} | dict.fromkeys(
    (
        "variable_declarator",
        "public_field_definition",
        "enum_assignment",
        "const_spec",
        "var_spec",
        "const_item",
        "static_item",
    ),
    ("name", "value"),
)
# The nodes through which a literal is part of a constant's value, and not an argument or a key.
_VALUE_CONTAINER_TYPES = frozenset(
    """list tuple set dictionary array object expression_list composite_literal literal_value
    literal_element array_expression tuple_expression struct_expression field_initializer_list
    reference_expression unary_operator unary_expression parenthesized_expression binary_operator
    binary_expression as_expression satisfies_expression concatenated_string""".split()  # noqa: SIM905
)
_ENTRY_TYPES = frozenset({"pair", "keyed_element", "field_initializer"})
_EXPORT_TYPES = frozenset({"export_specifier", "shorthand_property_identifier", "use_declaration"})


def break_changed_bodies(path: str, old: bytes, new: bytes) -> bytes:
    """Return `new`, with each new or changed function failing and each such constant altered.

    So that the result compiles and imports, a function does not fail while a module loads, and a
    constant that the file uses outside functions keeps its value. Code that depends on a constant
    in another way at load time can still fail then, and such a failure shows nothing about a test.
    The result equals `new` if there is nothing to break, as when the change only adds a type.
    """
    if not detect_language(path):
        return new
    old_source, source = parse_source(path, old), parse_source(path, new)
    old_functions = {_identify_function(old_source, node) for node in _list_functions(old_source)}
    load_time_names = _count_load_time_names(source)
    edits = [
        edit
        for function in _list_functions(source)
        if not _can_run_at_compile_time(function, load_time_names)
        and _identify_function(source, function) not in old_functions
        for edit in _break_function(source, function)
    ]
    if edits and source.language == "go":
        edits += [
            Edit(clause.end_byte, clause.end_byte, b'; import travisRuntime "runtime"')
            for clause in source.root.children
            if clause.type == "package_clause"
        ]
    return apply_edits(new, [*edits, *_alter_constants(old_source, source, load_time_names)])


def _is_function(node: Node) -> bool:
    return node.type in FUNCTION_TYPES and node.is_named


def _walk_scope(source: SourceFile, root: Node) -> Iterator[Node]:
    """Yield the product code in `root`, without the contents of nested functions."""
    test_nodes = collect_inline_test_nodes(source) if root == source.root else set()
    nodes = walk_tree(root, lambda node: not _is_function(node) and node not in test_nodes)
    return (node for node in nodes if node != root and node not in test_nodes)


def _list_functions(source: SourceFile) -> list[Node]:
    """Return the functions with a body, outer ones first. Only JavaScript's can be nested ones."""
    functions = list(filter(_is_function, _walk_scope(source, source.root)))
    if source.language == "javascript":  # a whole module is often one function
        for function in functions:
            functions += filter(_is_function, _walk_scope(source, function))
    return [function for function in functions if function.child_by_field_name("body")]


def _identify_function(source: SourceFile, function: Node) -> tuple[tuple[str, ...], ...]:
    root, nested_functions = function, set[Node]()
    if source.language == "javascript":
        nested_functions = set(filter(_is_function, _walk_scope(source, function)))
    elif function.parent and function.parent.type == "decorated_definition":
        root = function.parent
    return get_qualified_name(function), normalize_tokens(source, root, nested_functions)


def _count_load_time_names(source: SourceFile) -> Counter[str]:
    """Count the identifiers that are evaluated when `source` is loaded or compiled."""
    scopes = [source.root]
    for function in filter(_is_const_function, _list_functions(source)):
        scopes += function.children_by_field_name("body")
    return Counter(
        get_text(node)
        for scope in scopes
        for node in _walk_scope(source, scope)
        if node.type.endswith("identifier") and not _is_export(node)
    )


def _is_const_function(function: Node) -> bool:
    return any(n.type == "function_modifiers" and "const" in get_text(n) for n in function.children)


def _can_run_at_compile_time(function: Node, load_time_names: Counter[str]) -> bool:
    """Return whether `function` is a Rust `const fn` that likely initializes a constant."""
    if not _is_const_function(function):
        return False
    *scope, name = get_qualified_name(function)
    is_constructor = get_field_text(function, "return_type") in ("Self", *scope)
    return is_constructor or name in load_time_names


def _break_function(source: SourceFile, function: Node) -> list[Edit]:
    body = function.child_by_field_name("body")
    assert body
    if body.type not in ("block", "statement_block"):
        prefix, suffix = _FAILING_WRAPPERS[source.language]
        return [
            Edit(body.start_byte, body.start_byte, prefix.encode()),
            Edit(body.end_byte, body.end_byte, suffix.encode()),
        ]
    statement = _FAILING_STATEMENTS[source.language].encode()
    statements = list_operands(body)
    offset = body.start_byte + 1
    for node in statements:
        # Docstrings, "use strict" and inner attributes must come first.
        is_string = node.type == "expression_statement" and node.child(0).type == "string"
        if not is_string and node.type != "inner_attribute_item":
            break
        offset = node.end_byte
    if source.language != "python":
        needs_semicolon = source.content[offset - 1] in b"'\""
        return [Edit(offset, offset, (b"; " if needs_semicolon else b" ") + statement)]
    if offset > body.start_byte + 1:
        return [Edit(offset, offset, b"; " + statement)]
    offset = statements[0].start_byte if statements else body.start_byte
    return [Edit(offset, offset, statement + source.get_separator(offset, b"; "))]


def _list_constants(source: SourceFile) -> Iterator[tuple[Node, str, Node]]:
    """Yield the definition, name and value of each assignment outside functions."""
    for node in _walk_scope(source, source.root):
        if fields := _CONSTANT_FIELDS.get(node.type):
            name, value = get_field_text(node, fields[0]), node.child_by_field_name(fields[1])
            if value and (name == "__version__" or not name.startswith("_") or name[-1] != "_"):
                yield node, name, value


def _list_value_parts(value: Node) -> Iterator[Node]:
    stack = [value]
    while stack:
        node = stack.pop()
        if node.type in _ENTRY_TYPES:
            stack += list_operands(node)[-1:]
        elif node.type not in _VALUE_CONTAINER_TYPES:
            yield node
        elif node.type.startswith("binary_"):  # changing both operands could cancel out
            stack += list_operands(node)[:1]
        elif not node.child_by_field_name("length"):
            stack += list_operands(node)


def _alter_constants(
    old_source: SourceFile, source: SourceFile, load_time_names: Counter[str]
) -> Iterator[Edit]:
    old_constants = {
        (get_qualified_name(node), normalize_tokens(old_source, value))
        for node, _, value in _list_constants(old_source)
    }
    definition_counts = Counter(name for _, name, _ in _list_constants(source))
    used_integers = set(map(parse_integer, walk_tree(source.root)))
    for node, name, value in _list_constants(source):
        is_unchanged = (get_qualified_name(node), normalize_tokens(source, value)) in old_constants
        if is_unchanged or load_time_names[name] > definition_counts[name]:
            continue
        for part in _list_value_parts(value):
            if literal := alter_literal(part, used_integers):
                used_integers.add(int(literal) if literal.isdecimal() else None)
                yield Edit(part.start_byte, part.end_byte, literal.encode(errors="surrogateescape"))


def _is_export(identifier: Node) -> bool:
    parent = identifier.parent
    return identifier.type in _EXPORT_TYPES or bool(parent and parent.type in _EXPORT_TYPES)
