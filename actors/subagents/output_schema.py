"""Validation of a typed role's `resultSchema`, and of an answer against it."""

import re
from itertools import islice
from typing import Any

import msgspec
from jsonschema import Draft202012Validator, SchemaError
from referencing import Registry
from referencing.exceptions import Unresolvable

from travis.json_depth import check_json_depth
from travis.text import truncate_to_line

_MAX_SCHEMA_BYTES, _MAX_SCHEMA_DEPTH, _MAX_ANSWER_BYTES = 2**16, 32, 2**18
_MAX_ERRORS = 10
Schema = dict[str, Any] | bool


class StructuredAnswer(msgspec.Struct, frozen=True):
    summary: str
    output: Any
    artifacts: list[str] | None = None


def find_schema_error(schema: Schema) -> str | None:
    level_nodes: list[Any] = [schema]
    for _ in range(_MAX_SCHEMA_DEPTH):
        child_groups = (
            value.values() if isinstance(value, dict) else value for value in level_nodes if value
        )
        level_nodes = [
            v for values in child_groups if values is not True for v in values if _is_container(v)
        ]
    if level_nodes:
        return f"is nested over {_MAX_SCHEMA_DEPTH} deep"
    if len(msgspec.json.encode(schema)) > _MAX_SCHEMA_BYTES:
        return "is over 64 KiB"
    try:
        Draft202012Validator.check_schema(schema)
    except SchemaError as error:
        cause = truncate_to_line(error.message, 200)
        return f"is not a JSON Schema: at {error.json_path}, {cause}"
    return None


def _is_container(value: object) -> bool:
    return isinstance(value, dict | list)


def build_answer_instructions(schema: Schema, include_artifacts: bool) -> str:
    artifacts_field = (
        ', "artifacts": [paths of workspace files to hand over]' if include_artifacts else ""
    )
    answer_format = f'{{"summary": a few sentences, "output": your result{artifacts_field}}}'
    schema_rule = f"`output` must fit this JSON Schema: {msgspec.json.encode(schema).decode()}"
    format_rule = f"Your last message must be one JSON object and nothing else: {answer_format}."
    return f"{format_rule} {schema_rule}"


def validate_answer(text: str, schema: Schema) -> tuple[StructuredAnswer | None, list[str]]:
    """Return (the parsed answer, []) if `text` matches `schema`, or else (None, the errors)."""
    if len(text.encode()) > _MAX_ANSWER_BYTES:
        return None, ["The answer is over 256 KiB."]
    code_block = not text.lstrip().startswith("{") and re.search(
        r"(?ms)^```\w*\s*^(\{.*)^```", text
    )
    try:
        answer = msgspec.json.decode(
            check_json_depth(code_block[1] if code_block else text), type=StructuredAnswer
        )
        # An empty registry, so that a `$ref` never makes a request.
        validation_errors = Draft202012Validator(schema, registry=Registry()).iter_errors(
            answer.output
        )
        errors = [
            f"output{error.json_path[1:]}: {truncate_to_line(error.message, 200)}"
            for error in islice(validation_errors, _MAX_ERRORS)
        ]
    except msgspec.DecodeError as error:
        errors = [f"The answer is not the JSON object that was asked for: {error}."]
    except Unresolvable as error:
        errors = [f"The schema refers to {error.ref}, which is not inside it."]
    except RecursionError:
        errors = ["The answer or the schema is nested too deeply."]
    return (None, errors) if errors else (answer, [])
