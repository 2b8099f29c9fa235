"""Pure functions over the syntax of Python, JavaScript, TypeScript, Go and Rust files.

Each takes a repository-relative `path`, which selects the grammar, and file contents as bytes; an
absent file is `b""`. A file in another language is opaque: all of it is code, and it has no tests,
imports or mutants. A syntax error never raises.

- `source`: `detect_language`
- `changes`: `has_same_code`, `has_same_product_code`, `has_same_comments`, `apply_code_changes`,
  `revert_code_changes`
- `definitions`: `list_test_definitions`
- `broken_bodies`: `break_changed_bodies`
- `mutants`: `generate_mutants`, `apply_mutant`
- `references`: `list_imports`, `resolve_imports`, `list_string_literals`, `list_signature_names`
"""
