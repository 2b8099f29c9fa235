"""Parse and validate a task, a TOML plan or a handoff request."""

import re
from collections.abc import Mapping, Sequence
from graphlib import CycleError, TopologicalSorter
from itertools import combinations
from pathlib import Path
from typing import Annotated, Any, Literal
lazy import tomllib

import msgspec

from travis.error_codes import ErrorCode
from travis.errors import TravisError
from travis.files import read_config
from travis.mailbox.records import DEFAULT_ROUNDS, MAX_ROUNDS, Budget, PositiveFloat
from travis.redact import redact_registered_secrets, register_project_secrets
from travis.text import replace_surrogates
from travis.workers.config import MAX_WORKERS
from travis.workers.tasks.path_ownership import find_overlapping_path, normalize_owned_path

DEFAULT_TASK_NAME = "task"
MAX_PLAN_TASKS = 1000
MAX_PROMPT_LENGTH = 131_072
_SECONDS_PER_UNIT = {"": 1, "s": 1, "m": 60, "min": 60, "h": 3600}
_TaskName = Annotated[str, msgspec.Meta(pattern=r"\A(?=.*\S)[^\x00-\x1f\x7f]+\Z", max_length=200)]


class TaskSpec(msgspec.Struct, frozen=True, kw_only=True, forbid_unknown_fields=True):
    """A `[[task]]` table of a plan."""

    name: _TaskName
    prompt: Annotated[str, msgspec.Meta(pattern=r"\S", max_length=MAX_PROMPT_LENGTH)] = ""
    issue: Annotated[str, msgspec.Meta(pattern=r"\S")] | None = None  # a number or a URL
    after: list[str] = []
    owns: list[str] | None = None
    checks: list[str] | None = None  # None selects the project's default checks
    hidden_checks: list[str] = []
    review: _TaskName | None = None  # the reviewer: an agent or a model
    require_proof: bool = False
    agent: list[str] = []
    model: list[str] = []
    fallback: list[str] | None = None  # None selects the run's, or else the setting
    attempts: Annotated[int, msgspec.Meta(ge=1, le=MAX_WORKERS)] | None = None
    rounds: Annotated[int, msgspec.Meta(ge=1, le=MAX_ROUNDS)] = DEFAULT_ROUNDS
    commit: bool = True
    check_seconds: PositiveFloat | None = None
    budget: Budget = Budget()
    mode: Literal["supervised", "full_handoff"] = "supervised"

    @property
    def attempt_agents(self) -> list[tuple[str, str | None]]:
        """Return the (agent, model) of each attempt. The two lists are assigned round-robin."""
        agents = self.agent or ["travis"]
        models: Sequence[str | None] = self.model or (None,)
        attempt_count = self.attempts or max(len(agents), len(models))
        return [
            (agents[index % len(agents)], models[index % len(models)])
            for index in range(attempt_count)
        ]


class HandoffRequest(msgspec.Struct, frozen=True, kw_only=True):
    """The work of one run: a plan if `plan_text` or `plan_path` is set, or else one `task`.

    The fields from `name` to `budget` apply to `task`, and are those of `TaskSpec`.
    """

    task: str = ""
    name: str | None = None
    issue: str | int | None = None  # `task` may then be empty
    checks: list[str] | None = None
    hidden_checks: list[str] | None = None
    review: str | None = None
    owns: list[str] | None = None
    agent: str | None = None  # a comma-separated list starts a race
    model: str | None = None
    attempts: int | None = None
    rounds: int | None = None
    commit: bool = True
    check_seconds: float | None = None
    budget: Budget = Budget()
    require_proof: bool = False  # also applies to each task of a plan that has checks
    plan_text: str | None = None
    plan_path: str | None = None  # relative to `RunOptions.working_directory`
    base: str = "HEAD"
    max_workers: int | None = None
    full: bool = False  # a coordinating agent receives no messages from the run

    def build_task_specs(self, working_directory: Path) -> list[TaskSpec]:
        """Return the validated tasks. Raise `invalid_request` or `invalid_plan` otherwise."""
        if self.plan_path:
            task_specs = read_plan(working_directory / self.plan_path)
        elif self.plan_text:
            task_specs = parse_plan(self.plan_text, "The plan")
        else:
            fields = {name: getattr(self, name) for name in _SHARED_TASK_FIELDS}
            task_specs = [create_task_spec(self.task, **fields)]
        if self.full:
            return [msgspec.structs.replace(spec, mode="full_handoff") for spec in task_specs]
        return task_specs


_SHARED_TASK_FIELDS = set(HandoffRequest.__struct_fields__) & set(TaskSpec.__struct_fields__)


def parse_duration(text: str) -> float | None:
    """Return the seconds in a duration such as 90, 90s, 30m or 2h, or None if it is invalid."""
    match = re.fullmatch(r"(\d{1,9}(?:\.\d+)?) ?(s|m|min|h|)", text)
    return match and float(match[1]) * _SECONDS_PER_UNIT[match[2]]


def _normalize_field(key: str, value: Any) -> Any:
    """Convert `value` from its command-line notation, if it uses that."""
    match key, value:
        case "agent" | "model" | "fallback", str():
            return [name.strip() for name in value.split(",")]
        case "after" | "owns" | "checks" | "hidden_checks", str():
            return [value]
        case "check_seconds" | "seconds", str():
            return parse_duration(value) or value
        case "issue", int():
            return str(value)
        case "usd", str():
            return value.removeprefix("$")
        case "budget", str() | int() | float():
            return {"usd": _normalize_field("usd", value)}
        case "budget", dict():
            return {unit: _normalize_field(unit, limit) for unit, limit in value.items()}
    return value


def parse_task_spec(fields: Mapping[str, Any], location: str = "") -> TaskSpec:
    """Validate `fields`, the keys of a [[task]] table. `location` prefixes error messages."""
    provided_fields = {
        key: _normalize_field(key, value) for key, value in fields.items() if value is not None
    }
    try:
        task_spec = msgspec.convert(provided_fields, TaskSpec, strict=False)
        owned_paths = task_spec.owns and [normalize_owned_path(path) for path in task_spec.owns]
    except (msgspec.ValidationError, TravisError) as error:
        problem = re.sub(r"`str` matching regex '.*'", "some text", str(error)).replace("`$.", "`")
        if "unknown field" in problem:
            problem += f". A task may have: {', '.join(TaskSpec.__struct_fields__)}"
        raise TravisError(ErrorCode.INVALID_REQUEST, f"{location}{problem.rstrip('.')}.") from None
    if not (task_spec.prompt or task_spec.issue):
        raise TravisError(
            ErrorCode.INVALID_REQUEST, f"{location}The task needs a `prompt` or an `issue`."
        )
    if task_spec.attempts and task_spec.attempts < max(len(task_spec.agent), len(task_spec.model)):
        raise TravisError(
            ErrorCode.INVALID_REQUEST, f"{location}There are more agents or models than attempts."
        )
    return msgspec.structs.replace(task_spec, owns=owned_paths)


def create_task_spec(request: str, name: str | None = None, **fields: object) -> TaskSpec:
    prompt = None if fields.get("issue") and not request.strip() else replace_surrogates(request)
    return parse_task_spec({"name": name or derive_task_name(request), "prompt": prompt, **fields})


def derive_task_name(request: str) -> str:
    """Return a task name made of the first five words of `request`."""
    register_project_secrets(Path.cwd())  # the name is stored, and becomes a branch name
    redacted_request = redact_registered_secrets(request)
    return (
        "-".join(re.findall(r"\w+", redacted_request[:200].lower())[:5])[:40] or DEFAULT_TASK_NAME
    )


def read_plan(path: Path) -> list[TaskSpec]:
    return parse_plan(read_config(path), str(path))


def parse_plan(text: str, source: str) -> list[TaskSpec]:
    try:
        document = tomllib.loads(text)
    except tomllib.TOMLDecodeError as error:
        # Escaped to ASCII, because a curly quote or a no-break space is hard to see.
        excerpt = ascii(error.doc[error.pos :].partition("\n")[0][:30])
        problem = f"is not valid TOML: {error}, where it has {excerpt}"
        raise TravisError(ErrorCode.INVALID_PLAN, f"{source} {problem}.") from None
    except RecursionError, ValueError:
        raise TravisError(
            ErrorCode.INVALID_PLAN,
            f"{source} has a value that is nested too deeply or is too long.",
        ) from None
    tables = document.pop("task", None)
    if (unexpected_key := next(iter(document), None)) is not None:
        raise TravisError(
            ErrorCode.INVALID_PLAN, f"{source}: `{unexpected_key}` is outside any [[task]]."
        )
    if (
        not isinstance(tables, list)
        or not tables
        or not all(isinstance(table, dict) for table in tables)
    ):
        raise TravisError(
            ErrorCode.INVALID_PLAN, f"{source} needs a [[task]] table, in double brackets."
        )
    if len(tables) > MAX_PLAN_TASKS:
        raise TravisError(
            ErrorCode.INVALID_PLAN, f"{source} has more than {MAX_PLAN_TASKS:,} tasks."
        )
    header_line_numbers = [
        number
        for number, line in enumerate(text.split("\n"), 1)
        if re.match(r"\s*\[\[\s*task\s*\]\]", line)
    ]
    locations = (
        [f"line {number}" for number in header_line_numbers]
        if len(header_line_numbers) == len(tables)
        else [f"task {index + 1}" for index in range(len(tables))]
    )
    locations = [f"{source}, {location}: " for location in locations]
    task_specs = [
        parse_task_spec(table, location) for table, location in zip(tables, locations, strict=True)
    ]
    _validate_dependency_graph(task_specs, locations)
    return task_specs


def _validate_dependency_graph(task_specs: Sequence[TaskSpec], locations: Sequence[str]) -> None:
    location_by_name: dict[str, str] = {}
    for task_spec, location in zip(task_specs, locations, strict=True):
        if location_by_name.setdefault(task_spec.name, location) != location:
            raise TravisError(
                ErrorCode.INVALID_PLAN, f"{location}another task is called {task_spec.name} too."
            )
    dependencies_by_name = {task_spec.name: task_spec.after for task_spec in task_specs}
    for name, dependencies in dependencies_by_name.items():
        if unknown_names := [other for other in dependencies if other not in dependencies_by_name]:
            raise TravisError(
                ErrorCode.INVALID_PLAN,
                f"{location_by_name[name]}{name} comes after {unknown_names[0]}, "
                "which is not a task.",
            )
    ancestors_by_name: dict[str, set[str]] = {}
    try:
        for name in TopologicalSorter(dependencies_by_name).static_order():
            ancestors_by_name[name] = set(dependencies_by_name[name]).union(
                *(ancestors_by_name[other] for other in dependencies_by_name[name])
            )
    except CycleError as error:
        cycle = error.args[1]
        raise TravisError(
            ErrorCode.INVALID_PLAN,
            f"{location_by_name[cycle[0]]}dependency cycle: {' -> '.join(cycle)}.",
        ) from None
    for first, other in combinations([task_spec for task_spec in task_specs if task_spec.owns], 2):
        can_run_concurrently = (
            first.name not in ancestors_by_name[other.name]
            and other.name not in ancestors_by_name[first.name]
        )
        if can_run_concurrently and (
            path := find_overlapping_path(first.owns or (), other.owns or ())
        ):
            raise TravisError(
                ErrorCode.INVALID_PLAN,
                f"{location_by_name[other.name]}{other.name} and {first.name} both own {path}, "
                "and could run concurrently. Put one `after` the other, or narrow `owns`.",
            )
