"""Parse classic run policies.

Stored format: the tests verifier copies these error messages into hashed evidence.
"""

from typing import NamedTuple

from travis.traaviis.refusal import Refusal
from travis.traaviis.refusal_codes import RefusalCode
from travis.traaviis.storage.canonical_json import Document, get_field, get_string_list
from travis.traaviis.storage.safe_paths import MAX_READ_BYTES, normalize_safe_path

RUNNER = "residency.trusted-local.v1"
POLICY_UNSUPPORTED = RefusalCode.POLICY_UNSUPPORTED


class AgentPolicy(NamedTuple):
    timeout: float | None
    output_limit: int
    environment: dict[str, str]
    writable_paths: list[str]
    result_path: str
    patch_path: str
    allowed_exit_codes: list[int]


def parse_agent_policy(task: Document) -> AgentPolicy:
    policy = get_field(task, "agent_run_policy", dict, POLICY_UNSUPPORTED)
    output_limit = policy.get("max_output_bytes", 4 * 2**20)
    if not isinstance(output_limit, int) or output_limit < 0:
        raise Refusal(POLICY_UNSUPPORTED, '"max_output_bytes" must be a whole number.')
    result_path = normalize_safe_path(policy.get("result_path", "result.json"))
    patch_path = normalize_safe_path(policy.get("patch_path", "candidate.patch"))
    if not result_path or not patch_path:
        raise Refusal(
            POLICY_UNSUPPORTED, '"result_path" and "patch_path" must stay inside the workspace.'
        )
    return AgentPolicy(
        parse_timeout(policy),
        min(output_limit, MAX_READ_BYTES),
        parse_environment(policy),
        get_string_list({"writable_paths": ["."], **policy}, "writable_paths", POLICY_UNSUPPORTED),
        result_path,
        patch_path,
        parse_exit_codes(policy),
    )


def parse_environment(policy: Document) -> dict[str, str]:
    """Return the complete environment for `policy`. Raise `Refusal` if it is unsupported."""
    for key, supported_value in (("runner_profile", RUNNER), ("network", "unrestricted")):
        if policy.get(key) not in (None, supported_value):
            raise Refusal(
                POLICY_UNSUPPORTED,
                f'On this substrate "{key}" must be "{supported_value}", not {policy[key]!r}.',
            )
    declared_variables = get_field(policy, "environment", dict, POLICY_UNSUPPORTED)
    return {name: str(value) for name, value in declared_variables.items() if name != "PATH"}


def parse_timeout(document: Document) -> float | None:
    seconds = document.get("timeout_seconds")
    if seconds is not None and not (isinstance(seconds, int | float) and 0 <= seconds < 1e9):
        raise Refusal(POLICY_UNSUPPORTED, '"timeout_seconds" must be a number of seconds.')
    return seconds


def parse_exit_codes(document: Document) -> list[int]:
    exit_codes = document.get("allowed_exit_codes", [0])
    if not isinstance(exit_codes, list) or not all(
        isinstance(exit_code, int) for exit_code in exit_codes
    ):
        raise Refusal(POLICY_UNSUPPORTED, '"allowed_exit_codes" must be a list of integers.')
    return exit_codes
