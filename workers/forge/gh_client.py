"""Send requests to GitHub's API through `gh api`, which holds the login."""

import os
import re
import time
from collections.abc import Mapping
from typing import Any, NamedTuple

import msgspec

from travis.error_codes import ErrorCode
from travis.errors import TravisError
from travis.mailbox.records import JsonObject
from travis.workers.forge.commands import format_error_output, run_network_command
from travis.workers.forge.interface import RateLimitError

MINIMUM_GH_VERSION = "2.100"  # for --allow-escape-sequences, without which CI logs are refused
_TIMEOUT_SECONDS = 120
_NOT_LOGGED_IN_EXIT_STATUS = 4
_DEFAULT_RETRY_SECONDS = 60  # GitHub's minimum for a secondary limit that names no time
_MAX_RETRY_SECONDS = 3600
_PERMANENT_STATUSES = (403, 404, 410, 422)
_PERMANENT_ERROR_TYPES = ("FORBIDDEN", "INSUFFICIENT_SCOPES", "NOT_FOUND", "UNPROCESSABLE")
_FIXED_ENV = {
    "GH_PROMPT_DISABLED": "1",
    "GH_NO_UPDATE_NOTIFIER": "1",
    # These would change the format of the output.
    "GH_FORCE_TTY": "",
    "GH_DEBUG": "",
    "CLICOLOR_FORCE": "0",
}


class Response(NamedTuple):
    status: int
    headers: dict[str, str]  # by lower-case name
    body: str


def parse_response(output: str) -> Response | None:
    """Parse the `output` of `gh api --include`. Return None if it has no HTTP response."""
    if not (match := re.match(r"(?s)HTTP/\S+ (\d{3})[^\n]*\n(.*?)^\r?\n", output, re.MULTILINE)):
        return None
    fields = (line.partition(":") for line in match[2].splitlines())
    headers = {name.lower(): value.strip() for name, _, value in fields}
    return Response(int(match[1]), headers, output[match.end() :])


def get_retry_seconds(response: Response, current_time: float) -> float:
    """Return how long the rate-limited `response` forbids requests."""
    retry_after = response.headers.get("retry-after", "")
    reset_time = response.headers.get("x-ratelimit-reset", "")
    if retry_after.isdecimal():
        seconds: float = int(retry_after)
    elif response.headers.get("x-ratelimit-remaining") == "0" and reset_time.isdecimal():
        seconds = int(reset_time) - current_time
    else:
        seconds = _DEFAULT_RETRY_SECONDS
    return min(max(seconds, 1), _MAX_RETRY_SECONDS)


class GhClient:
    """`env` is the environment of `gh`. It defaults to this process's."""

    def __init__(self, host: str, env: Mapping[str, str] | None = None) -> None:
        self._host = host
        self._env = {**(os.environ if env is None else env), **_FIXED_ENV}

    def fetch_resource(self, path: str) -> str:
        """Return the body of the REST resource at `path`."""
        return self._send_request(path).body

    def execute_operation(self, document: str, **variables: object) -> Any:
        """Return the `data` of the GraphQL query or mutation `document`."""
        return self.execute_with_optional_field(document, None, variables)[0]

    def execute_with_optional_field(
        self, document: str, field_name: str | None, variables: Mapping[str, object]
    ) -> tuple[Any, bool]:
        """Return (`data`, whether the login may read all of the field `field_name`)."""
        request = msgspec.json.encode({"query": document, "variables": variables})
        response = self._send_request("graphql", "--input=-", stdin=request)
        try:
            result = msgspec.json.decode(response.body, type=JsonObject)
        except msgspec.DecodeError:
            result = {}
        errors = result.get("errors") or []
        if result.get("data") and all(
            error.get("type") == "FORBIDDEN" and field_name in (error.get("path") or ())
            for error in errors
        ):
            return result["data"], not errors
        message = " ".join(error.get("message", "") for error in errors) or "no GraphQL result"
        if "rate limit" in message.lower() or "submitted too quickly" in message:
            raise RateLimitError(self._host, get_retry_seconds(response, time.time()))
        is_permanent = any(error.get("type") in _PERMANENT_ERROR_TYPES for error in errors)
        raise self._make_response_error(message, is_permanent)

    def _send_request(self, path: str, *options: str, stdin: bytes = b"") -> Response:
        argv = ["gh", "api", f"--hostname={self._host}", "--include", "--allow-escape-sequences"]
        try:
            process = run_network_command(
                [*argv, *options, path], self._env, _TIMEOUT_SECONDS, stdin
            )
        except FileNotFoundError:
            raise self._make_install_error("is not installed, or not on PATH") from None
        if "unknown flag" in process.stderr:
            raise self._make_install_error("is too old")
        response = parse_response(process.stdout)
        is_unauthorized = response is not None and response.status == 401
        if process.returncode == _NOT_LOGGED_IN_EXIT_STATUS or is_unauthorized:
            raise TravisError(
                ErrorCode.FORGE_UNAVAILABLE,
                f"gh is not logged in to {self._host}. "
                f"Run `gh auth login --hostname {self._host}`.",
            )
        # gh also exits 1 for a GraphQL error, which has status 200 and is handled by the caller.
        if response is None or (response.status < 300 and process.returncode and not stdin):
            raise TravisError(
                ErrorCode.FORGE_UNAVAILABLE,
                f"gh cannot reach {self._host}: {format_error_output(process.stderr)}.",
            )
        if response.status == 429 or (
            response.status == 403 and "rate limit" in response.body.lower()
        ):
            raise RateLimitError(self._host, get_retry_seconds(response, time.time()))
        if response.status >= 300:
            message = process.stderr.removeprefix("gh: ")
            raise self._make_response_error(message, response.status in _PERMANENT_STATUSES)
        return response

    def _make_response_error(self, message: str, is_permanent: bool) -> TravisError:
        return TravisError(
            ErrorCode.FORGE_REFUSED if is_permanent else ErrorCode.FORGE_UNAVAILABLE,
            f"{self._host} answered: {format_error_output(message)}.",
        )

    def _make_install_error(self, cause: str) -> TravisError:
        return TravisError(
            ErrorCode.FORGE_UNAVAILABLE,
            f"gh, the GitHub CLI, {cause}. Install version {MINIMUM_GH_VERSION} or later, "
            f"then run `gh auth login --hostname {self._host}`.",
        )
