"""A candidate's fingerprint: a digest of exactly the inputs that could change its results.

Results are stored under it as `recipe`, so changing the digested structure discards them.
"""

import os
import re
import shlex
import shutil
import stat
from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import suppress
from pathlib import Path

import travis
from travis.errors import TravisError
from travis.redact import Redactor
from travis.text import truncate_to_line
from travis.traaviis.batches.result_store import STORE_DIRECTORY, PlannedCandidate
from travis.traaviis.batches.spec import AgentSpec, Candidate, EpisodeSettings
from travis.traaviis.execution.patches import GENERATED_PATHS
from travis.traaviis.refusal import Refusal
from travis.traaviis.refusal_codes import RefusalCode
from travis.traaviis.sessions import normalize_argv
from travis.traaviis.storage.content_ids import digest_json
from travis.traaviis.storage.file_hashing import hash_file
from travis.traaviis.storage.file_trees import walk_files
lazy from travis.workers.batches.agent_command import build_agent_command

_FINGERPRINT_VERSION = "travis.recipe.v1"
_SCRIPT_SUFFIXES = {".py", ".js", ".mjs", ".cjs", ".ts", ".rb", ".sh"}


def iter_file_arguments(argv: Sequence[str]) -> Iterator[str]:
    """Yield the arguments in `argv` that name a file, except an installed program."""
    for index, arg in enumerate(argv):
        is_installed_program = (
            index == 0 and os.path.basename(os.path.dirname(arg) or "bin") == "bin"
        )
        if os.path.isfile(arg) and not is_installed_program:
            yield arg


def _find_source_files(readable_path: str, programs: Sequence[str]) -> list[str]:
    """Return the files at `readable_path` that may be part of the agent's source.

    In a directory, those are the files with the same suffix as a script of `programs` inside it.
    """
    if not os.path.isdir(readable_path):
        return [readable_path] if os.path.isfile(readable_path) else []
    contained_programs = [
        path for path in map(Path, programs) if path.absolute().is_relative_to(readable_path)
    ]
    if not (suffixes := tuple({path.suffix for path in contained_programs} & _SCRIPT_SUFFIXES)):
        return []
    source_paths = []
    for directory, subdirectories, file_names in os.walk(readable_path):
        subdirectories[:] = set(subdirectories).difference(GENERATED_PATHS, [STORE_DIRECTORY])
        source_paths += [f"{directory}/{name}" for name in file_names if name.endswith(suffixes)]
    return sorted(filter(os.path.isfile, source_paths))


class CandidateFingerprint:
    def __init__(self, candidate: Candidate, settings: EpisodeSettings) -> None:
        self._file_stats: dict[str, tuple[int, ...]] = {}
        home_entries = (
            walk_files(settings.home) if settings.home and os.path.isdir(settings.home) else {}
        )
        files = (
            path for path, stat_result in home_entries.items() if stat.S_ISREG(stat_result.st_mode)
        )
        inputs = {
            "version": [_FINGERPRINT_VERSION, travis.__version__],
            "entrants": [
                self._collect_agent_inputs(agent_spec, settings)
                for agent_spec in candidate.agent_specs
            ],
            "host": [settings.platform, settings.toolchain, settings.sandbox, settings.show],
            "home": [
                [ascii(path), self._hash_and_track_file(f"{settings.home}/{path}")]
                for path in files
            ],
        }
        description_counts = Counter(map(describe_agent_spec, candidate.agent_specs))
        description = ", ".join(
            name if count == 1 else f"{count} of {name}"
            for name, count in description_counts.items()
        )
        if candidate.race:
            description = f"a race: {description}"
        self.planned_candidate = PlannedCandidate(
            candidate.candidate_key, digest_json(inputs), description
        )

    def _collect_agent_inputs(
        self, agent_spec: AgentSpec, settings: EpisodeSettings
    ) -> list[object]:
        inputs: list[object] = [agent_spec.agent, agent_spec.model, agent_spec.base_url]
        argv = list(agent_spec.argv)
        if not argv:
            with suppress(TravisError):  # on a cluster, this machine need not have the key
                agent_command = build_agent_command(agent_spec)
                argv = agent_command.argv
                inputs.append(agent_command.fingerprint_inputs)
        variables = {}
        for name, equals, value in (
            setting.partition("=") for setting in (*settings.env, *agent_spec.env)
        ):
            resolved_value = value if equals else os.environ.get(name, "")
            variables[name] = (
                None
                if _is_omitted_from_fingerprint(name, resolved_value)
                else ascii(resolved_value)
            )
        paths = [*iter_file_arguments(argv), *filter(None, map(shutil.which, argv[:1]))]
        paths += [
            path
            for readable_path in settings.show
            for path in _find_source_files(readable_path, paths)
        ]
        return [*inputs, argv, variables, list(map(self._hash_and_track_file, paths))]

    def _hash_and_track_file(self, path: str) -> str:
        self._file_stats[path] = _get_mtime_and_size(path)
        return hash_file(path)

    def require_unchanged(self) -> None:
        for path, recorded_stat in self._file_stats.items():
            if _get_mtime_and_size(path) != recorded_stat:
                message = (
                    f"{path} changed while {self.planned_candidate.key} was running. Run again."
                )
                raise Refusal(RefusalCode.CANDIDATE_CHANGED, message)


def _is_omitted_from_fingerprint(name: str, value: str) -> bool:
    """Return whether `value` is a key, which may be rotated without changing the candidate.

    This rule is part of the stored fingerprints, so it must not follow `is_credential`.
    """
    name_match = re.search("(?i)(key|token|secret|password|credential)s?(?![a-z])", name)
    return bool(name_match) and not re.fullmatch("[0-9]{1,9}", value)


def _get_mtime_and_size(path: str) -> tuple[int, ...]:
    with suppress(OSError):
        stat_result = Path(path).stat()
        return stat_result.st_mtime_ns, stat_result.st_size
    return ()


def describe_agent_spec(agent_spec: AgentSpec) -> str:
    if agent_spec.argv:
        return truncate_to_line(
            shlex.join(normalize_argv(Redactor().redact_argv(agent_spec.argv))), 120
        )
    return " with ".join(filter(None, [agent_spec.agent or "travis", agent_spec.model]))
