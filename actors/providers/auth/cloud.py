"""Get credentials from the AWS and Google libraries. Every function here blocks."""

import os
import re
from collections.abc import Mapping
from functools import cache
from types import SimpleNamespace
from typing import Any

import httpx
lazy import google.auth
lazy from botocore.session import Session
lazy from google.auth import exceptions

from travis import redact
from travis.actors.providers.connection_options import get_connection_options
from travis.actors.providers.errors import extract_error_message
from travis.actors.providers.types import ProviderError


def sign_aws_request(url: str, body: bytes, variables: Mapping[str, str]) -> dict[str, str]:
    """Return the SigV4 headers for a POST of `body` to the Bedrock endpoint `url`."""
    try:
        from botocore.auth import SigV4Auth
        from botocore.awsrequest import AWSRequest
        from botocore.credentials import Credentials
        from botocore.exceptions import BotoCoreError, ClientError
    except ImportError:
        raise _make_missing_extra_error("bedrock", "AWS_BEARER_TOKEN_BEDROCK") from None
    # These may come from a dotenv file, which botocore does not read.
    keys = [variables.get(f"AWS_{n}") for n in ("ACCESS_KEY_ID", "SECRET_ACCESS_KEY")]
    try:
        if all(keys):
            credentials = Credentials(*keys, variables.get("AWS_SESSION_TOKEN"))
        elif (
            credentials := _get_aws_session(variables.get("AWS_PROFILE")).get_credentials()
        ) is None:
            hint = "Set AWS_PROFILE or AWS_BEARER_TOKEN_BEDROCK."
            raise ProviderError(f"No AWS credentials were found. {hint}", retryable=False)
        frozen_credentials = credentials.get_frozen_credentials()
    except (BotoCoreError, ClientError) as error:
        raise ProviderError(
            f"No AWS credentials: {extract_error_message(str(error))}.", retryable=False
        ) from None
    redact.register_secret(frozen_credentials.secret_key)
    redact.register_secret(frozen_credentials.token or "")
    region_match = re.search(r"bedrock-runtime(?:-fips)?\.([a-z0-9-]+)\.", url)
    region = region_match[1] if region_match else variables.get("AWS_REGION", "us-east-1")
    request = AWSRequest("POST", url, data=body)
    SigV4Auth(frozen_credentials, "bedrock", region).add_auth(request)
    return {name.lower(): value for name, value in request.headers.items()}


@cache
def _get_aws_session(profile: str | None) -> Any:
    return Session(profile=profile)


def get_google_auth_headers(variables: Mapping[str, str]) -> tuple[dict[str, str], str]:
    """Return (headers, project id) for the application default credentials."""
    try:
        from google.auth.exceptions import GoogleAuthError, TransportError
    except ImportError:
        raise _make_missing_extra_error("vertex", "GOOGLE_CLOUD_API_KEY") from None
    headers: dict[str, str] = {}
    try:
        credentials, project = _load_google_credentials(
            variables.get("GOOGLE_APPLICATION_CREDENTIALS")
        )
        if not credentials.valid:
            credentials.refresh(_send_google_auth_request)
        credentials.apply(headers)
    except GoogleAuthError as error:
        error_message = f"No Google credentials: {extract_error_message(str(error))}."
        raise ProviderError(error_message, retryable=isinstance(error, TransportError)) from None
    redact.register_secret(credentials.token)
    if not (project := variables.get("GOOGLE_CLOUD_PROJECT") or project):
        raise ProviderError("Vertex AI needs GOOGLE_CLOUD_PROJECT to be set.", retryable=False)
    return headers, project


@cache
def _load_google_credentials(path: str | None) -> Any:
    library: Any = google.auth
    options = {"scopes": ["https://www.googleapis.com/auth/cloud-platform"]}
    if path != os.environ.get("GOOGLE_APPLICATION_CREDENTIALS", "").strip() and path:
        # `path` came from a dotenv file, which google-auth does not read.
        return library.load_credentials_from_file(
            path, request=_send_google_auth_request, **options
        )
    return library.default(request=_send_google_auth_request, **options)


def _send_google_auth_request(
    url: str, method: str = "GET", body: Any = None, headers: Any = None, **options: Any
) -> Any:
    """An httpx transport for google-auth, whose built-in transports need `requests`."""
    library: Any = exceptions
    try:
        timeout_seconds = options.get("timeout") or 30
        response = httpx.request(
            method,
            url,
            content=body,
            headers=headers,
            timeout=timeout_seconds,
            **get_connection_options(httpx.URL(url)),
        )
    except httpx.HTTPError as error:
        raise library.TransportError(str(error)) from error
    return SimpleNamespace(
        status=response.status_code, headers=response.headers, data=response.content
    )


def _make_missing_extra_error(extra: str, variable: str) -> ProviderError:
    hint = f"Set {variable}, or install travis-orchestrator[{extra}] to use cloud credentials."
    return ProviderError(hint, retryable=False)
