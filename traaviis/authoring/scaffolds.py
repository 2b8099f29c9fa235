"""The id-token guard, which shows that a scaffold asserts no identity."""

import re
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path
from typing import NamedTuple

from travis.traaviis.pack import ENVIRONMENT_VERSION
from travis.traaviis.profiles.strict.task_config import RUNNER, TEST_PLAN_VERSION
from travis.traaviis.refusal import Refusal
from travis.traaviis.refusal_codes import RefusalCode
from travis.traaviis.storage.canonical_json import Document, encode_pretty_json, parse_json
from travis.traaviis.storage.content_ids import ID_FIELDS
from travis.traaviis.storage.file_trees import write_file
from travis.traaviis.storage.temp_directories import require_empty_directory, stage_directory
from travis.traaviis.substrates import ExactRepository, World

# The last two are minted by engines that execute worlds.
ID_PREFIXES = frozenset({*ID_FIELDS, "scen", "replay"})


class IdToken(NamedTuple):
    prefix: str
    remainder: str
    classification: str  # id, malformed or unknown


def find_id_tokens(text: str) -> list[IdToken]:
    tokens = []
    for candidate in re.findall(r"[A-Za-z0-9_.-]+", text):
        for position, chunk in enumerate(candidate.strip(".-").split(".")):
            segments = chunk.split("-")
            for index, prefix in enumerate(segments[:-1]):
                remainder = "-".join(segments[index + 1 :])
                if classification := _classify_token(
                    prefix, remainder, is_embedded=bool(position or index)
                ):
                    tokens.append(IdToken(prefix, remainder, classification))
                    break
    return tokens


def _classify_token(prefix: str, remainder: str, is_embedded: bool) -> str | None:
    if not (prefix[:1].isalpha() and remainder[:1].isalnum()):
        return None
    if prefix not in ID_PREFIXES:
        return "unknown" if re.fullmatch("[0-9a-f]{16,}", remainder) else None
    if re.fullmatch("[0-9a-f]{8,}", remainder):
        return "id"
    is_prose = len(remainder) < 8 or re.fullmatch("[a-z]{1,15}(-[a-z]{1,15})*", remainder)
    return None if is_embedded or is_prose else "malformed"


def find_identity_violations(files: Mapping[str, bytes]) -> list[str]:
    """Each place where the files hold an id, something shaped like one, or a field for one."""
    violations = []
    for path, data in sorted(files.items()):
        try:
            tokens = find_id_tokens(data.decode())
        except UnicodeDecodeError:
            continue
        violations += [f"{path}: {t.classification} {t.prefix}-{t.remainder}" for t in tokens]
        if path.endswith(".json"):
            try:
                violations += [f"{path}: key {key}" for key in _iter_id_keys(parse_json(data))]
            except ValueError:
                violations.append(f"{path}: not JSON")
    return violations


def _iter_id_keys(value: object) -> Iterator[str]:
    if isinstance(value, dict):
        yield from (key for key in value if key in ID_FIELDS.values())
        value = list(value.values())
    if isinstance(value, list):
        for item in value:
            yield from _iter_id_keys(item)


_DEFAULT_DISTRIBUTION = {"entrypoint": "README.md", "documentation": ["README.md"]}
_README_USAGE = """
| File | What it holds |
|---|---|
| `subject/` | The files that the agent starts from. List each one in `snapshot_def.json` |
| `task.json` | The objective, the test command, and the limits of the agent and the tests |
| `reward.json` | What each signal is worth |

    trvs pack . ../package
    trvs eval-one ../package --env YOUR_API_KEY -- travis234 --mode print
"""


def _build_common_files(
    name: str, description: str, profile: str, usage_text: str, **extra_fields: object
) -> dict[str, bytes]:
    environment = {
        "environment_version": ENVIRONMENT_VERSION,
        "substrate_profile": profile,
        "name": name,
        "description": description,
        "distribution": _DEFAULT_DISTRIBUTION,
        **extra_fields,
    }
    readme = f"# {name}\n\n{description}\n{usage_text}"
    return {"README.md": readme.encode(), "env.json": encode_pretty_json(environment)}


def build_world_scaffold(name: str, description: str, source: str) -> dict[str, bytes]:
    subject = {"kind": World.kind, "path": "world.wrl", "world_profile": "forge.world.core.v1"}
    usage_text = "\n    trvs inspect world.wrl\n    trvs pack . ../package\n"
    files = _build_common_files(
        name, description, World.profile, usage_text, subject=subject, tasks=[], rewards=[]
    )
    return {**files, "world.wrl": source.encode()}


def build_repository_scaffold(
    name: str,
    description: str,
    *,
    include: Iterable[str],
    objective: str,
    tests: Document,
    weights: Mapping[str, float],
    agent_seconds: float = 1800,
    base_revision: str | None = None,
    **extra_task_fields: Document,
) -> dict[str, bytes]:
    """The documents of a strict environment with one task. `extra_task_fields` holds other parts of the task."""
    profile = ExactRepository.profile
    reference = {"snapshot_def": "snapshot_def.json"}
    task = {
        "task_spec_version": "traaviis.task.v1",
        "substrate_profile": profile,
        "subject": reference,
        "instructions": {"objective": objective},
        "reward_spec": "reward.json",
        "verifier_plan": {"required": list(weights)},
        "termination": {"mode": "one_shot"},
        "agent_run_policy": {
            "runner_profile": RUNNER,
            "network": "unrestricted",
            "timeout_seconds": agent_seconds,
        },
        **extra_task_fields,
        "test_plan": {
            "test_plan_version": TEST_PLAN_VERSION,
            "run_policy": {"runner_profile": RUNNER, "network": "disabled"},
            **tests,
        },
    }
    reward = {
        "reward_spec_version": "traaviis.reward.v1",
        "substrate_profile": profile,
        "signals": {
            signal: {"verifier": f"travis.strict-{signal.replace('_', '-')}.v1", "weight": weight}
            for signal, weight in weights.items()
        },
        # Nothing else makes up for work that does not pass.
        "caps": [{"when": {"signal": "tests", "state": "fail"}, "reward_max": 0}],
        "aggregation": "terminal",
    }
    definition = {
        "snapshot_def_version": "residency.snapshot-def.v1",
        "root": "subject",
        "base_revision": base_revision,
        "exclusions": ["*__pycache__/*", "*.pytest_cache/*", "*.DS_Store"],
        "include": sorted(include),
    }
    files = _build_common_files(
        name,
        description,
        profile,
        _README_USAGE,
        subject={"kind": ExactRepository.kind, **reference},
        tasks=["task.json"],
        rewards=["reward.json"],
        profiles={"runner_profile": RUNNER},
        splits={"all": ["task.json"]},
    )
    documents = {"task.json": task, "reward.json": reward, "snapshot_def.json": definition}
    return files | {path: encode_pretty_json(document) for path, document in documents.items()}


def write_scaffold(files: Mapping[str, bytes], destination: Path) -> None:
    if violations := find_identity_violations(files):
        raise Refusal(
            RefusalCode.SOURCE_PREBOUND, "A template asserts an id.", violations=violations
        )
    require_empty_directory(destination)
    with stage_directory(destination) as staging_directory:
        for path, data in files.items():
            write_file(staging_directory / path, [data])
