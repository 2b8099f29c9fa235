"""Classify environment variables as credentials, by name or by the shape of the value."""

import os
import re
from collections.abc import Collection, Mapping

PASSTHROUGH_VARIABLE = "TRAVIS234_TOOL_ENV_PASSTHROUGH"

_WHITESPACE = r"(?:\s|\\[rn])++"  # literal, or escaped in a JSON string
_KEY_PREFIX = r"sk-|gh[pousr]_|github_pat_|glpat-|npm_|xox[baprs]-|gsk_|xai-|nvapi-|csk-"
# Unlike a key, an identifier such as npm_config_registry consists of short lower-case words.
_NOT_IDENTIFIER = r"(?=[a-z_-]{0,40}(?:[A-Z0-9]|[a-z]{15}))"
# Text that is a secret wherever it occurs.
SECRET_PATTERN = re.compile(
    r"Bearer (?![Aa]uth[a-z]+tion\b)[A-Za-z0-9._~+/=-]{12,}"
    r"|-----BEGIN [A-Z ]{0,20}PRIVATE KEY-----"
    rf"(?:{_WHITESPACE}(?:[\w+/=]{{16,}}+|[\w+/=]++(?={_WHITESPACE}-----END)"
    r"|(?:Proc-Type|DEK-Info): \S+))*+"
    rf"|\b(?:{_KEY_PREFIX}){_NOT_IDENTIFIER}[A-Za-z0-9_-]{{12,}}"
    r"|\b(?:hf_|[sr]k_live_|[sr]k_test_|whsec_|dop_v1_)[A-Za-z0-9]{24,}"
    r"|\bpypi-AgE[A-Za-z0-9_-]{20,}"
    r"|\bA[KS]IA[0-9A-Z]{16}"
    r"|\b(?:AIza|ya29\.)[A-Za-z0-9_.-]{20,}"
    r"|(?<![\w-])eyJ[\w-]{8,}+\.eyJ[\w-]{8,}+\.[\w-]{8,}"
)
# Each has the groups `prefix`, `secret` and `suffix`.
_EMBEDDED_SECRET_PATTERNS = (
    # scheme://user:password@host. The password may contain an unescaped @.
    r"(?P<prefix>://[^\s/:@]*+:)(?P<secret>[^\s/]+)(?P<suffix>@)",
    # scheme://token@host
    r"(?P<prefix>://)(?P<secret>(?=[a-zA-Z_-]*\d)[\w-]{20,}+)(?P<suffix>:?@)",
    # user:password@tcp(host), the DSN of Go's MySQL driver
    r"^(?P<prefix>\w+:)(?P<secret>\S+)(?P<suffix>@(?:tcp|unix)\()",
    # A parameter of a libpq, JDBC, ODBC or Azure connection string, of a URL, or of a JVM.
    r"(?i)(?P<prefix>(?:password|\bpwd|secret|token|(?:account|access|api)_?key|[?&]sig)=['\"]?)"
    r"(?P<secret>[^\s;&'\"/][^\s;&'\"]*+)(?P<suffix>)",
    r"(?i)(?P<prefix>authorization[:=] ?(?:basic|token) )(?P<secret>[\w+/=-]++)(?P<suffix>)",
    r"(?P<prefix>hooks\.slack\.com/services/|discord\.com/api/webhooks/)"
    r"(?P<secret>[\w/-]++)(?P<suffix>)",
)

# These hold the address of an agent that signs or authenticates for whoever connects.
_AGENT_VARIABLES = frozenset(
    {"SSH_AUTH_SOCK", "GPG_AGENT_INFO", "KRB5CCNAME", "VSCODE_GIT_IPC_HANDLE"}
)
# The name patterns match upper-case words that are joined by underscores.
_PASSWORD_NAME = r"(?:PASSWORDS?|PASSWD|PASSPHRASE|SSHPASS|_PWD|_PW|_PASS)(?:_|$)"
_SECRET_NAME = (
    r"(?:TOKEN|SECRETS?|CREDENTIALS?|CREDS"
    r"|(?:API|ACCESS|SECRET|PRIVATE|SIGNING|ENCRYPTION|MASTER|LICENSE|DEPLOY)_?KEYS?)(?:_|$)"
    r"|^(?:BW|OP)_SESSION(?:_|$)"
)
# These also name ordinary settings (SORT_KEY=name), so the value must look generated.
_AMBIGUOUS_NAME = r"(?:^|_)(?:KEYS?|TOKENS|AUTH|AUTHORIZATION|PAT|PASS|COOKIE|SALT|JWT)(?:_|$)"
_METADATA_NAME = (
    r"_(?:FILE|PATH|DIR|URL|URI|ENDPOINT|HOST|PORT|DOMAIN|NAME|USER|USERNAME|EMAIL|TYPE|MODE"
    r"|METHOD|PROVIDER|BACKEND|HELPER|COMMAND|CMD|ALGORITHM|PREFIX|LENGTH|SIZE|COUNT|LIMIT"
    r"|TTL|TIMEOUT|EXPIRY|EXPIRATION|LIFETIME|MS|SECONDS|MINUTES|DAYS|ARN|REGION|VERSION|ENV)$"
    r"|(?<!ACCESS_KEY)(?<!SECRET)_ID$|(?:PUBLIC|PUBLISHABLE)_KEY$|^GIT_CONFIG_KEY_\d+$"
)
_BOOLEAN_VALUES = frozenset({"", "0", "1", "true", "false", "yes", "no", "on", "off"})


def is_credential(name: str, value: str) -> bool:
    """Return whether the variable `name` with `value` holds or gives access to a credential."""
    if name in _AGENT_VARIABLES:
        return bool(value)
    return is_named_secret(name, value) or has_secret_shape(value)


def is_named_secret(name: str, value: str) -> bool:
    """Return whether `name` marks all of `value` as a secret."""
    normalized_name = re.sub(r"(?<=[a-z])(?=[A-Z])|[\W_]+", "_", name).upper()
    if name in _AGENT_VARIABLES or value.lower() in _BOOLEAN_VALUES:
        return False
    if re.search(_PASSWORD_NAME, normalized_name):
        is_secret = True
    elif re.search(_SECRET_NAME, normalized_name):
        is_secret = not re.fullmatch(r"[0-9]{1,9}", value)
    else:
        is_secret = bool(re.search(_AMBIGUOUS_NAME, normalized_name)) and is_distinctive(value)
    return is_secret and not re.search(_METADATA_NAME, normalized_name) and not _is_file_path(value)


def has_secret_shape(value: str) -> bool:
    """Return whether `value` contains a key in a known format, or a URL or DSN with a password."""
    if len(value) < 10 or value.startswith("/"):
        return False
    return bool(SECRET_PATTERN.search(value) or find_embedded_secrets(value))


def find_embedded_secrets(value: str) -> list[tuple[str, str, str]]:
    """Return (prefix, secret, suffix) for each password in the URLs and DSNs in `value`."""
    return [
        (match["prefix"], match["secret"], match["suffix"])
        for pattern in _EMBEDDED_SECRET_PATTERNS
        for match in re.finditer(pattern, value)
        if not match["secret"].startswith("${") and match["secret"].lower() not in _BOOLEAN_VALUES
    ]


def is_distinctive(value: str) -> bool:
    """Return whether `value` is unlikely to occur in ordinary text, unlike `postgres`."""
    if len(value) >= 12:
        return not re.fullmatch(r"[a-z_-]{,23}", value)
    return len(value) >= 8 and not re.fullmatch(r"[A-Za-z_. -]*[0-9_.-]*", value)


def _is_file_path(value: str) -> bool:
    # A Base64 secret can start with a slash too.
    if not value.startswith(("/", "~/", "./", "../")):
        return False
    return os.path.exists(value) or bool(re.fullmatch(r"[a-z0-9_./~-]+|.*\.\w{1,5}", value))


def is_proxy_variable(name: str) -> bool:
    return name.lower().endswith("_proxy")


def get_passthrough_names(env: Mapping[str, str]) -> set[str]:
    """Return the variable names that `PASSTHROUGH_VARIABLE` lists in `env`."""
    return {name.strip() for name in env.get(PASSTHROUGH_VARIABLE, "").split(",")} - {""}


def withhold_credentials(
    env: Mapping[str, str], passed_names: Collection[str] = ()
) -> tuple[dict[str, str], list[str]]:
    """Return (`env` without its credentials, the sorted names that were withheld).

    A variable stays if `passed_names` or `PASSTHROUGH_VARIABLE` names it. A proxy URL stays too,
    even with a password, because there is no network access without it.
    """
    allowed_names = get_passthrough_names(env).union(passed_names)
    withheld_names = sorted(
        name
        for name, value in env.items()
        if name not in allowed_names and not is_proxy_variable(name) and is_credential(name, value)
    )
    filtered_env = {name: value for name, value in env.items() if name not in withheld_names}
    for name in withheld_names:
        # Git exits with an error if a pair below GIT_CONFIG_COUNT is missing.
        if match := re.fullmatch(r"GIT_CONFIG_(?:KEY|VALUE)_(\d+)", name):
            filtered_env[f"GIT_CONFIG_KEY_{match[1]}"] = "travis.withheld"
            filtered_env[f"GIT_CONFIG_VALUE_{match[1]}"] = "true"
    if allowed_names:  # so that a later filter, such as the one for provider keys, keeps them too
        filtered_env[PASSTHROUGH_VARIABLE] = ",".join(sorted(allowed_names))
    return filtered_env, withheld_names
