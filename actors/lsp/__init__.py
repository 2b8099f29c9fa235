"""The `lsp` tool: code queries and previewed edits through language servers."""
