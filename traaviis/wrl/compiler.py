"""Compile a world with the built-in engine, or with the external engine in TRVS_FORGE_DIR."""

import importlib.util
import os
import sys
from functools import cache
from pathlib import Path
from typing import Any

from travis.traaviis.refusal import Refusal
from travis.traaviis.refusal_codes import RefusalCode
from travis.traaviis.storage.canonical_json import Document
from travis.traaviis.storage.content_ids import compute_content_id
from travis.traaviis.storage.file_hashing import normalize_line_endings
from travis.traaviis.storage.safe_paths import read_member
lazy from travis.traaviis.wrl import lowering

# The Forge release whose output the built-in engine reproduces byte for byte.
_COMPATIBLE_FORGE_VERSION = "v0.7.0-alpha.5"
_RESULT_VERSION = "forge.lower-result.v1"


def get_engine_info() -> Document:
    if (external_engine := _get_external_engine()) is None:
        return {
            "engine": "built-in",
            "api_version": "1",
            "bench_version": _COMPATIBLE_FORGE_VERSION,
        }
    return {"engine": "outside", **_call_engine(external_engine, "engine_info")}


def get_identity_verifier_version() -> str:
    release = str(get_engine_info().get("bench_version")).removeprefix("v")
    result_version = getattr(_get_external_engine(), "LOWER_RESULT_VERSION", _RESULT_VERSION)
    return f"forge.identity.v1@api-1@lower-{result_version}@engine-{release}"


def compile_world(source: bytes) -> Document:
    """Return the result of lowering `source`, with `semantic_artifact_id` and `graph`."""
    try:
        text = normalize_line_endings(source).decode()
    except UnicodeDecodeError:
        raise _make_compile_error(RefusalCode.WRL_UNSUPPORTED_FEATURE, "it is not UTF-8") from None
    if (external_engine := _get_external_engine()) is None:
        return _compile_with_builtin_engine(text)
    result = _call_engine(external_engine, "lower_source", text)
    if not result.get("ok"):
        raise _make_compile_error(
            result.get("error_presentation", {}).get("code"), result.get("error")
        )
    return result


def compile_world_file(path: Path) -> Document:
    resolved_path = path.resolve()
    return compile_world(
        read_member(resolved_path.parent, resolved_path.name, RefusalCode.SUBJECT_MISSING)
    )


def compute_world_id(source: bytes) -> str:
    return str(compile_world(source)["semantic_artifact_id"])


def _compile_with_builtin_engine(text: str) -> Document:
    try:
        artifact = lowering.lower_world(text)
    except Refusal as error:
        raise _make_compile_error(error.code, error.message) from None
    nodes = [
        {"id": item["object_id"], **{key: item[key] for key in ("role", "ports", "static_config")}}
        for item in artifact["objects"]
    ]
    graph = {"nodes": nodes, "edges": artifact["edges"]}
    if "async_routes" in artifact:
        graph["routes"] = artifact["async_routes"]
    return {
        "ok": True,
        "semantic_artifact_id": compute_content_id("sem", artifact),
        "diagnostics": [],
        "graph": graph,
        "result_version": _RESULT_VERSION,
        "engine_version": _COMPATIBLE_FORGE_VERSION,
        "error": None,
    }


def _make_compile_error(code: object, message: object) -> Refusal:
    diagnostics = [{"code": code, "message": message}]
    text = f"The world does not lower: {message}."
    return Refusal(RefusalCode.SUBJECT_UNLOWERABLE, text, diagnostics=diagnostics)


def _get_external_engine() -> Any:
    engine_directory = os.environ.get("TRVS_FORGE_DIR")
    return _load_engine_module(Path(engine_directory).absolute()) if engine_directory else None


@cache
def _load_engine_module(engine_directory: Path) -> Any:
    spec = importlib.util.spec_from_file_location("forge_api", engine_directory / "forge_api.py")
    assert spec and spec.loader
    module = importlib.util.module_from_spec(spec)
    sys.path.insert(0, str(engine_directory))
    try:
        spec.loader.exec_module(module)
    except Exception as error:
        raise _make_engine_unavailable_error(error) from None
    if getattr(module, "ENGINE_API_VERSION", None) != "1":
        raise _make_engine_unavailable_error('its ENGINE_API_VERSION is not "1"')
    return module


def _call_engine(module: Any, function_name: str, *args: str) -> Document:
    try:
        return dict(getattr(module, function_name)(*args))
    except Exception as error:
        raise _make_engine_unavailable_error(error) from None


def _make_engine_unavailable_error(cause: object) -> Refusal:
    message = f"The engine in TRVS_FORGE_DIR does not work: {cause}. Unset it to use ours."
    return Refusal(RefusalCode.ENGINE_UNAVAILABLE, message)
