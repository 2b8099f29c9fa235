import subprocess

import pytest

from travis.credentials import PASSTHROUGH_VARIABLE, is_credential, withhold_credentials

VALUE = "f3Kq81xZp0aLm27c"


@pytest.mark.parametrize(
    "name",
    [
        "GITHUB_TOKEN",
        "NPM_TOKEN",
        "CLIENT_SECRET",
        "DB_PASSWORD",
        "PGPASSWORD",
        "MYSQL_PWD",
        "SMTP_PASS",
        "SSHPASS",
        "STRIPE_API_KEY",
        "APIKEY",
        "AWS_ACCESS_KEY_ID",
        "AWS_SECRET_ACCESS_KEY",
        "SECRET_KEY_BASE",
        "APP_KEY",
        "npm_config__authToken",
        "NPM_CONFIG__AUTH",
        "DOCKER_AUTH_CONFIG",
        "AZURE_DEVOPS_EXT_PAT",
        "BW_SESSION",
        "TF_TOKEN_app_terraform_io",
        "CARGO_REGISTRY_TOKEN",
        "VAULT_SECRET_ID",
        "GPG_PASSPHRASE",
    ],
)
def test_name_identifies_credential(name):
    assert is_credential(name, VALUE)


@pytest.mark.parametrize(
    ("name", "value"),
    [
        ("SSH_AUTH_SOCK", "/tmp/ssh-abc/agent.1"),
        ("DB_PASSWORD", "123456"),
        ("DB_PASSWORD", "postgres"),
        ("AWS_SECRET_ACCESS_KEY", "/JalrXUtnFEMI/K7MDENG+bPxRfiCYEXAMPLEKEY"),
        ("X", f"ghp_{VALUE}"),
        ("X", f"sk_live_{VALUE}{VALUE}"),
        ("X", f"-----BEGIN RSA PRIVATE KEY-----\n{VALUE}\n-----END RSA PRIVATE KEY-----"),
        ("X", "eyJhbGciOiJIUzI1.eyJzdWIiOiIxMjM0.SflKxwRJSMeKKF2Q"),
        ("DATABASE_URL", "postgres://app:hunter2@db/app"),
        ("REDIS_URL", "redis://:hunter2@cache:6379"),
        ("TOKEN_URL", "https://app:hunter2@example.invalid"),
        ("DSN", "host=db user=app password=hunter2"),
        ("DSN", "Server=db;Uid=app;Pwd=hunter2;"),
        ("DSN", "app:hunter2@tcp(db:3306)/app"),
        ("JDBC", "jdbc:postgresql://db/app?user=app&password=hunter2"),
        ("SENTRY_DSN", "https://0123456789abcdef0123456789abcdef@sentry.invalid/1"),
        ("ALERTS", f"https://hooks.slack.com/services/T0/B0/{VALUE}"),
    ],
)
def test_value_identifies_credential(name, value):
    assert is_credential(name, value)


@pytest.mark.parametrize(
    ("name", "value"),
    [
        ("TOKENIZERS_PARALLELISM", "false"),
        ("TOKENIZER", "bert-base-uncased-v2"),
        ("MAX_TOKENS", "4096"),
        ("TOKEN_LIMIT", "100k"),
        ("GIT_CONFIG_KEY_0", "url.https://example.invalid/.insteadOf"),
        ("PWD", "/home/me/sk-Project12345678"),
        ("OLDPWD", "/home/me"),
        ("PATH", "/opt/npm_Package12345678/bin:/usr/bin"),
        ("GOOGLE_APPLICATION_CREDENTIALS", "/home/Me/Account.json"),
        ("TLS_PRIVATE_KEY", "./certs/server"),
        ("DB_PASSWORD_FILE", "password.txt"),
        ("PASSWORD_STORE_DIR", "store"),
        ("GIT_ASKPASS", "ksshaskpass"),
        ("GIT_AUTHOR_NAME", "Ada Lovelace 1815"),
        ("XAUTHORITY", "/run/user/1000/xauth"),
        ("KEYBOARD_LAYOUT", "us-International1"),
        ("SORT_KEY", "created_at"),
        ("STRIPE_PUBLISHABLE_KEY", VALUE),
        ("USE_TOKEN", "true"),
        ("GITHUB_TOKEN", ""),
        ("DATABASE_URL", "postgres://app@localhost:5432/app"),
        ("REMOTE", "ssh://git@example.invalid:22/a.git"),
        ("npm_config_registry", "http://localhost:4873/@scope"),
    ],
)
def test_ordinary_variable_is_not_credential(name, value):
    assert not is_credential(name, value)


def test_passed_names_and_proxies_are_kept():
    env = dict.fromkeys(["A_TOKEN", "B_TOKEN", "C_TOKEN"], VALUE)
    env |= {"https_proxy": "http://me:hunter2@proxy:3128", PASSTHROUGH_VARIABLE: " A_TOKEN, "}
    filtered_env, withheld_names = withhold_credentials(env, ["B_TOKEN"])
    assert withheld_names == ["C_TOKEN"]
    assert env.keys() - filtered_env.keys() == {"C_TOKEN"}
    assert filtered_env["https_proxy"] == env["https_proxy"]
    assert filtered_env[PASSTHROUGH_VARIABLE] == "A_TOKEN,B_TOKEN"


def test_git_still_runs_after_a_config_pair_is_withheld():
    env = {
        "GIT_CONFIG_COUNT": "2",
        "GIT_CONFIG_KEY_0": "http.extraHeader",
        "GIT_CONFIG_VALUE_0": f"Authorization: Basic {VALUE}",
        "GIT_CONFIG_KEY_1": "core.abbrev",
        "GIT_CONFIG_VALUE_1": "9",
    }
    filtered_env, _ = withhold_credentials(env)
    output = subprocess.check_output(["git", "config", "--list"], env=filtered_env, text=True)
    assert "core.abbrev=9" in output
    assert VALUE not in output
