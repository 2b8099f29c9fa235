"""`BatchSpec`, the request for a batch, and the parsing and validation of candidate sets."""

import re
from pathlib import Path
from typing import Annotated, Literal

import msgspec

from travis.credentials import is_credential
from travis.error_codes import ErrorCode
from travis.errors import TravisError
from travis.files import parse_json_config, read_config
from travis.mailbox.records import Budget
from travis.secret_sources import find_argv_secrets
from travis.traaviis.refusal import Refusal
from travis.traaviis.refusal_codes import RefusalCode
from travis.traaviis.storage.canonical_json import Document

MAX_CANDIDATES = 100
MAX_RACE_AGENTS = 16
MAX_JOBS = 1024
MAX_REPEATS = 10_000
_CANDIDATE_SET_VERSION = "traaviis.candidate-set.v1"


class _StrictStruct(msgspec.Struct, frozen=True, kw_only=True, forbid_unknown_fields=True):
    pass


class AgentSpec(_StrictStruct, frozen=True, kw_only=True):
    """A command (`argv`) or a named `agent`. A `model` alone selects the built-in agent."""

    argv: tuple[str, ...] = ()
    agent: str | None = None
    model: str | None = None
    base_url: str | None = None
    env: tuple[str, ...] = ()  # each is NAME or NAME=VALUE


class Candidate(AgentSpec, frozen=True, kw_only=True):
    candidate_key: str
    race: tuple[AgentSpec, ...] = ()

    @property
    def agent_specs(self) -> list[AgentSpec]:
        single_spec = AgentSpec(
            argv=self.argv, agent=self.agent, model=self.model, base_url=self.base_url
        )
        return [
            msgspec.structs.replace(spec, env=self.env + spec.env)
            for spec in self.race or [single_spec]
        ]


class EpisodeSettings(_StrictStruct, frozen=True, kw_only=True):
    """Settings of every episode. Variable names and paths resolve on the machine that runs it."""

    platform: str = "unknown"
    toolchain: Document | None = None
    sandbox: bool = True
    env: tuple[str, ...] = ()
    show: tuple[str, ...] = ()
    home: str | None = None


class BatchSpec(_StrictStruct, frozen=True, kw_only=True):
    kind: Literal["eval", "batch"] = "batch"
    packages: Annotated[list[str], msgspec.Meta(min_length=1)]
    split: str = "all"
    candidates: list[Candidate]
    output: str | None = None
    repeat: Annotated[int, msgspec.Meta(ge=1, le=MAX_REPEATS)] = 1
    jobs: Annotated[int, msgspec.Meta(ge=1, le=MAX_JOBS)] | None = None
    retries: Annotated[int, msgspec.Meta(ge=0, le=100)] = 2
    budget: Budget = Budget()
    scheduler: str | None = None
    settings: EpisodeSettings = EpisodeSettings()


def read_candidates(path: Path) -> list[Candidate]:
    try:
        text = read_config(path)
    except TravisError as error:
        raise Refusal(RefusalCode.CANDIDATE_SET_UNREADABLE, error.message) from None
    try:
        document = parse_json_config(text, path)
    except TravisError as error:
        raise Refusal(RefusalCode.CANDIDATE_SET_MALFORMED, error.message) from None
    if unknown_keys := sorted(document.keys() - {"candidate_set_version", "candidates"}):
        raise Refusal(
            RefusalCode.CANDIDATE_SET_MALFORMED, f'{path} has the unknown key "{unknown_keys[0]}".'
        )
    if document.get("candidate_set_version") != _CANDIDATE_SET_VERSION:
        message = f'In {path}, "candidate_set_version" must be "{_CANDIDATE_SET_VERSION}".'
        raise Refusal(RefusalCode.CANDIDATE_SET_VERSION, message)
    try:
        return msgspec.convert(document.get("candidates"), list[Candidate])
    except ValueError as error:
        error_message = str(error).replace("`$", "`candidates").replace("`null`", "nothing")
        codes = {
            "argv": RefusalCode.CANDIDATE_ARGV_INVALID,
            "candidate_key": RefusalCode.CANDIDATE_KEY_INVALID,
        }
        field_match = re.search(
            r"(?:\.|missing required field `)(argv|candidate_key)\b", error_message
        )
        raise Refusal(
            codes[field_match[1]] if field_match else RefusalCode.CANDIDATE_SET_MALFORMED,
            f"{path}: {error_message}.",
        ) from None


def validate_batch_spec(batch_spec: BatchSpec) -> None:
    if not batch_spec.candidates:
        raise Refusal(RefusalCode.CANDIDATE_SET_EMPTY, '"candidates" is empty.')
    max_candidates = MAX_CANDIDATES if batch_spec.kind == "batch" else 1
    if (candidate_count := len(batch_spec.candidates)) > max_candidates:
        message = f"There are {candidate_count} candidates; the limit is {max_candidates}."
        raise Refusal(RefusalCode.CANDIDATE_SET_MALFORMED, message)
    lowercase_keys = set()
    for candidate in batch_spec.candidates:
        key = candidate.candidate_key
        if not re.fullmatch("[A-Za-z0-9][A-Za-z0-9_.-]{0,63}", key) or "--" in key:
            rule = "up to 64 letters, digits, _, . and single -, starting with a letter or digit"
            raise Refusal(
                RefusalCode.CANDIDATE_KEY_INVALID,
                f"candidate_key {key[:80]!r} is invalid. Use {rule}.",
            )
        # Keys are used as directory names, and some file systems ignore case.
        if key.lower() in lowercase_keys:
            raise Refusal(
                RefusalCode.CANDIDATE_KEY_DUPLICATE, f"Two candidates have the key {key}."
            )
        lowercase_keys.add(key.lower())
        _validate_candidate(candidate)
    if batch_spec.scheduler:
        reject_inline_secrets(batch_spec, "--scheduler")


def _validate_candidate(candidate: Candidate) -> None:
    key, race = candidate.candidate_key, candidate.race
    if race and (candidate.argv or candidate.agent or candidate.model or candidate.base_url):
        raise Refusal(
            RefusalCode.CANDIDATE_SET_MALFORMED,
            f'{key} has "race", so its commands and models must be inside "race".',
        )
    if len(race) > MAX_RACE_AGENTS:
        raise Refusal(
            RefusalCode.CANDIDATE_SET_MALFORMED,
            f"{key} races {len(race)} agents; the limit is {MAX_RACE_AGENTS}.",
        )
    for agent_spec in candidate.agent_specs:
        names_agent = agent_spec.agent or agent_spec.model or agent_spec.base_url
        if bool(agent_spec.argv) == bool(names_agent) or agent_spec.argv[:1] == ("",):
            message = f'{key} needs either "argv", a list of strings, or a "model" or "agent".'
            raise Refusal(RefusalCode.CANDIDATE_ARGV_INVALID, message)
        texts = (*agent_spec.argv, *agent_spec.env, agent_spec.model or "")
        if re.search("[\0\ud800-\udfff]", "".join(texts)):
            raise Refusal(
                RefusalCode.CANDIDATE_ARGV_INVALID,
                f'{key} has a NUL or a lone surrogate in "argv", "env" or "model".',
            )
        if re.match(r"[^/]*//[^/]*@", agent_spec.base_url or ""):
            raise Refusal(
                RefusalCode.CANDIDATE_SET_MALFORMED,
                f'The "base_url" of {key} is stored, so it must not contain credentials.',
            )


def list_inherited_variables(batch_spec: BatchSpec) -> list[str]:
    """Return the names in the `env` lists of `batch_spec` that take this process's value."""
    agent_specs = [*candidate.agent_specs for candidate in batch_spec.candidates]
    settings = {*batch_spec.settings.env} | {*agent_spec.env for agent_spec in agent_specs}
    return sorted(setting for setting in settings if "=" not in setting)


def reject_inline_secrets(batch_spec: BatchSpec, flag: str) -> None:
    """Raise `USAGE` if `batch_spec` contains a secret. `flag` is the option that would send it."""
    agent_specs = [*candidate.agent_specs for candidate in batch_spec.candidates]
    prefix = f"With {flag}, the batch spec is stored or sent, so it must not contain a secret."
    if any(key for agent_spec in agent_specs for key in find_argv_secrets(agent_spec.argv)):
        message = f"{prefix} Remove the secret from the command, and pass it with --env NAME."
        raise TravisError(ErrorCode.USAGE, message)
    for setting in (
        *batch_spec.settings.env,
        *(*agent_spec.env for agent_spec in agent_specs),
    ):
        name, equals, value = setting.partition("=")
        if equals and is_credential(name, value):
            message = f"{prefix} Export {name}, and pass its name without a value."
            raise TravisError(ErrorCode.USAGE, message)
