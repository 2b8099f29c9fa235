"""Read the variables that configure models. The environment overrides a dotenv file."""

import io
import os
import re
from collections.abc import Callable, Collection, Iterable, Mapping
from contextlib import suppress
from pathlib import Path
lazy import shlex
lazy import subprocess

lazy from dotenv.parser import parse_stream

from travis import redact
from travis.actors.providers.catalog.registry import load_providers
from travis.actors.providers.catalog.schema import BUILTIN_PROVIDERS, CREDENTIAL_VARIABLES, Provider
from travis.credentials import get_passthrough_names
from travis.error_codes import ErrorCode
from travis.errors import TravisError
from travis.files import read_config
from travis.paths import expand_user_path
from travis.settings import Project
from travis.unconfirmed_files import format_unconfirmed_warning, is_unconfirmed

MAIN_MODEL_PREFIX = "TRAVIS234_WORKER_LLM_"
COMPRESSION_MODEL_PREFIX = "TRAVIS234_COMPRESSION_LLM_"
_VARIABLE_REFERENCE_PATTERN = r"\$(?:([$!])|(\w+)|\{(\w+)\})"
_SECRET_HEADER_PATTERN = r"(?i)auth|key|token|secret|cookie"


def load_model_variables(
    project: Project,
    dotenv: str | None,
    providers: Collection[Provider],
    warn: Callable[[str], object],
) -> dict[str, str]:
    redact.register_project_secrets(project.directory)
    secret_names = _collect_secret_names(providers)
    for provider in providers:
        if provider.api_key and provider.api_key[0] not in "$!":
            redact.register_secret(provider.api_key)
    names = secret_names.union(*(provider.variables for provider in BUILTIN_PROVIDERS))

    def is_model_variable(name: str) -> bool:
        return name in names or name.startswith((MAIN_MODEL_PREFIX, COMPRESSION_MODEL_PREFIX))

    path = (
        expand_user_path(dotenv)
        if dotenv
        else _find_trusted_dotenv(project, is_model_variable, warn)
    )
    if path:
        redact.process_redactor.add_dotenv(path)
    process_variables = {
        name: value.strip() for name, value in os.environ.items() if is_model_variable(name)
    }
    layers = (_read_dotenv(path, is_model_variable) if path else {}, process_variables)
    for layer in layers:
        for name in secret_names & layer.keys():
            redact.register_secret(layer[name])
    return {name: value for layer in layers for name, value in layer.items() if value}


def strip_credentials(env: Mapping[str, str]) -> dict[str, str]:
    """Return `env` without provider keys, for programs that a model or a repository chose."""
    secret_names = CREDENTIAL_VARIABLES
    with suppress(TravisError):  # model selection reports an invalid models.json
        secret_names = _collect_secret_names(load_providers().values())
    passthrough_names = get_passthrough_names(env)
    return {k: v for k, v in env.items() if k not in secret_names or k in passthrough_names}


def resolve_config_value(value: str, variables: Mapping[str, str], description: str) -> str:
    """Return the output of `!command`, or else `value` with each `$NAME` expanded.

    `value` is a key or a header from models.json, and `description` names it in errors.
    """
    if value.startswith("!"):
        return _run_credential_command(value[1:], description)

    def substitute_reference(match: re.Match[str]) -> str:
        name = match[2] or match[3]
        if replacement := match[1] or variables.get(name) or os.environ.get(name):
            return replacement
        raise TravisError(
            ErrorCode.NO_MODEL, f"{description} needs the variable {name}, which is not set."
        )

    return re.sub(_VARIABLE_REFERENCE_PATTERN, substitute_reference, value).strip()


def find_referenced_variables(value: str) -> set[str]:
    matches = [] if value.startswith("!") else re.findall(_VARIABLE_REFERENCE_PATTERN, value)
    return {bare or braced for escape, bare, braced in matches if not escape}


def is_secret_header(name: str) -> bool:
    return bool(re.search(_SECRET_HEADER_PATTERN, name))


def _collect_secret_names(providers: Iterable[Provider]) -> frozenset[str]:
    values = []
    for provider in providers:
        entries = (*(provider.models or ()), *provider.model_overrides.values())
        headers = [*provider.headers.items()]
        headers += [item for entry in entries for item in (entry.headers or {}).items()]
        values += [provider.api_key, *(value for name, value in headers if is_secret_header(name))]
    return CREDENTIAL_VARIABLES.union(
        *(find_referenced_variables(value) for value in values if value)
    )


def _run_credential_command(command: str, description: str) -> str:
    try:
        argv = [os.path.expanduser(arg) for arg in shlex.split(command)] or [""]
        # Run in the home directory, so that a relative path cannot select a repository's program.
        completed_process = subprocess.run(
            argv, stdin=subprocess.DEVNULL, capture_output=True, timeout=10, cwd=Path.home()
        )
        output = completed_process.stdout.decode(errors="replace").strip()
        failure_reason = (
            f"exited with {completed_process.returncode}"
            if completed_process.returncode
            else "printed nothing"
        )
        if output and not completed_process.returncode:
            return output
    except subprocess.TimeoutExpired:
        failure_reason = "timed out after 10 s"
    except (OSError, ValueError) as error:
        failure_reason = f"could not start ({error})"
    raise TravisError(ErrorCode.NO_MODEL, f"The command for {description} {failure_reason}.")


def _find_trusted_dotenv(
    project: Project, is_model_variable: Callable[[str], bool], warn: Callable[[str], object]
) -> Path | None:
    """Return the nearest `.env` if its directory is trusted, or else None.

    An untrusted file could redirect requests to a server or an account of its author.
    """
    directories = (project.directory, *project.directory.parents)
    path = next(
        (directory / ".env" for directory in directories if (directory / ".env").is_file()), None
    )
    if path is None or path.parent == Path.home().resolve():
        return path
    if is_unconfirmed(path):
        warn(format_unconfirmed_warning(path))
        return None
    trust_decision = project.get_trust_decision(path.parent)
    if trust_decision is None and os.access(path, os.R_OK):
        with path.open(errors="replace") as file:
            names = re.findall(r"(?m)^[^\w#\n]*(?:export +)?(\w+)", file.read(2**20))
        if any(is_model_variable(name) and not name.startswith("AWS_") for name in names):
            warn(f"Ignored {path}: its directory is not trusted. Run `travis234 trust` there.")
    return path if trust_decision else None


def _read_dotenv(path: Path, is_model_variable: Callable[[str], bool]) -> dict[str, str]:
    values = {}
    for binding in parse_stream(io.StringIO(read_config(path))):
        text = binding.original.string
        if binding.key and binding.value is not None:
            values[binding.key] = binding.value.strip()
        elif (binding.error or binding.key) and any(
            map(is_model_variable, re.findall(r"\w+", text)[:2])
        ):
            line_number = binding.original.line + text[: -len(text.lstrip())].count("\n")
            raise TravisError(
                ErrorCode.INVALID_FILE, f"{path}, line {line_number}: expected NAME=value."
            )
    return {name: value for name, value in values.items() if is_model_variable(name)}
