"""The table of languages and package managers."""

from collections.abc import Mapping
from typing import NamedTuple


class Language(NamedTuple):
    name: str
    runtime: str  # the program whose version an install depends on
    program_pattern: str  # matches the programs that need the dependencies
    input_pattern: str  # matches the relative paths of the files that an install depends on
    output_pattern: str = ""  # matches the relative paths of the untracked files that it creates
    bin_directory: str = ""
    # Gate checkouts discard bytecode, so this compiles the test runner once, in the cache.
    warm_up_command: str = ""


PYTHON = Language(
    "Python",
    "python3",
    r"python[\d.]*|pytest|unittest|coverage|mypy|pyright|tox|nox|uv|poetry|pip|manage\.py",
    r"(.*/)?(pyproject\.toml|setup\.(py|cfg)|uv\.(lock|toml)|poetry\.(lock|toml)|\.python-version"
    r"|[^/]*(requirements|constraints)[^/]*\.(txt|in)|requirements/[^/]+|hatch_build\.py"
    r"|Cargo\.(toml|lock)|CMakeLists\.txt|meson\.build|[^/]+\.(c|cc|cpp|h|hpp|pyx|pxd|rs))"
    r"|build\.py|tox\.ini",
    # An editable install also writes version files and compiled extensions among the sources.
    r"(?!(.*/)?(__pycache__|build|target|uv\.lock|poetry\.lock)$).*",
    ".venv/bin",
    ".venv/bin/python -Ic 'import pytest'",
)
NODE = Language(
    "Node",
    "node",
    r"node|npm|npx|pnpm|yarn|bunx?|jest|vitest|mocha|ava|tap|tsc|tsx|eslint",
    r"(.*/)?(package\.json|package-lock\.json|npm-shrinkwrap\.json|pnpm-(lock|workspace)\.yaml"
    r"|yarn\.lock|bun\.lockb?|bunfig\.toml|\.npmrc|\.yarnrc(\.yml)?|\.pnpmfile\.[cm]js|\.nvmrc"
    r"|\.node-version|[^/]+\.prisma)|(\.yarn|patches)/.*",
    r"(.*/)?node_modules(/.*)?|\.pnp\.[\w.]+|\.yarn(/.*)?",
    "node_modules/.bin",
)
RUST = Language("Rust", "rustc", "cargo", r"(.*/)?(Cargo\.(toml|lock)|\.cargo/config(\.toml)?)")
GO = Language("Go", "go", "go|gotestsum", r"(.*/)?go\.(mod|sum|work)")


class PackageManager(NamedTuple):
    program: str
    language: Language
    lockfiles: tuple[str, ...]
    locked_install: str  # fails if the lockfile does not match the manifests
    unlocked_install: str
    # Appended to an install command so that it runs no code of the project or of a package.
    download_options: str = ""
    test_command: str = ""
    workspace_test_command: str = ""  # for a workspace whose root has no tests of its own
    run_prefix: str = ""  # runs a program in the environment that the manager keeps
    cache_paths: tuple[str, ...] = ()  # templates for `path_templates`
    variables: Mapping[str, str] = {}  # for the install, and for the commands that use its result
    download_variables: Mapping[str, str] = {}  # have the same purpose as `download_options`
    offline_variables: Mapping[str, str] = {}  # make an install use only what was downloaded


# Corepack and node-gyp keep programs and headers here, which an install uses.
_NODE_TOOL_CACHES = ("$COREPACK_HOME", "$XDG_CACHE_HOME/node", "$XDG_CACHE_HOME/node-gyp")
UV = PackageManager(
    "uv",
    PYTHON,
    ("uv.lock",),
    "uv sync --locked",
    "uv sync",
    "--no-build --no-install-local",
    run_prefix="uv run ",
    cache_paths=("$UV_CACHE_DIR", "$XDG_CACHE_HOME/uv"),
    offline_variables={"UV_OFFLINE": "1"},
)
POETRY = PackageManager(
    "poetry",
    PYTHON,
    ("poetry.lock",),
    "poetry install",
    "poetry lock && poetry install",
    "--no-root --no-directory --no-plugins",
    run_prefix="poetry run ",
    cache_paths=("$POETRY_CACHE_DIR", "$XDG_CACHE_HOME/pypoetry"),
    variables={"POETRY_VIRTUALENVS_IN_PROJECT": "true", "POETRY_VIRTUALENVS_CREATE": "true"},
    download_variables={"POETRY_INSTALLER_ONLY_BINARY": ":all:"},
)
PIP = PackageManager(
    "python3",
    PYTHON,
    (),
    "",
    "python3 -m venv .venv && .venv/bin/pip install",
    "--only-binary :all:",
    cache_paths=("$PIP_CACHE_DIR", "$XDG_CACHE_HOME/pip"),
)
NPM = PackageManager(
    "npm",
    NODE,
    ("package-lock.json", "npm-shrinkwrap.json"),
    "npm ci --prefer-offline --no-audit",
    "npm install --no-audit",
    "--ignore-scripts",
    "npm test",
    "npm test --workspaces --if-present",
    cache_paths=("$NPM_CONFIG_CACHE", *_NODE_TOOL_CACHES),
    offline_variables={"npm_config_offline": "true"},
)
PNPM = PackageManager(
    "pnpm",
    NODE,
    ("pnpm-lock.yaml",),
    "pnpm install --frozen-lockfile",
    "pnpm install --no-frozen-lockfile",
    "--ignore-scripts",
    "pnpm test",
    "pnpm --recursive test",
    cache_paths=(
        *("$PNPM_CONFIG_STORE_DIR", "$PNPM_HOME/store", "$XDG_CACHE_HOME/pnpm"),
        *("$PNPM_HOME/.tools", "$PNPM_HOME/package-manager-envs", *_NODE_TOOL_CACHES),
    ),
    # pnpm compares modification times, so it would install again before each script.
    variables={"pnpm_config_verify_deps_before_run": "false"},
    offline_variables={"pnpm_config_offline": "true", "npm_config_offline": "true"},
)
YARN_CLASSIC = PackageManager(
    "yarn",
    NODE,
    ("yarn.lock",),
    "yarn install --frozen-lockfile",
    "yarn install",
    "--ignore-scripts",
    "yarn test",
    "yarn workspaces run test",
    cache_paths=("$YARN_CACHE_FOLDER", "$XDG_CACHE_HOME/yarn", *_NODE_TOOL_CACHES),
)
YARN_BERRY = PackageManager(
    "yarn",
    NODE,
    ("yarn.lock",),
    "yarn install --immutable",
    "yarn install --no-immutable",
    "--mode=skip-build",
    "yarn test",
    "yarn workspaces foreach --all run test",
    cache_paths=("$YARN_GLOBAL_FOLDER", "~/.yarn/berry", *_NODE_TOOL_CACHES),
    # Otherwise .pnp.cjs would load each package from a cache that workers can write.
    variables={"YARN_ENABLE_GLOBAL_CACHE": "false"},
)
BUN = PackageManager(
    "bun",
    NODE,
    ("bun.lock", "bun.lockb"),
    "bun install --frozen-lockfile",
    "bun install",
    "--ignore-scripts",
    "bun run test",
    "bun run --filter '*' test",
    cache_paths=("$BUN_INSTALL_CACHE_DIR", "$BUN_INSTALL/install/cache"),
)
# These two install nothing into a checkout. They fill the user's caches.
CARGO = PackageManager(
    "cargo",
    RUST,
    ("Cargo.lock",),
    "cargo fetch --locked",
    "cargo fetch",
    test_command="cargo test",
    workspace_test_command="cargo test --workspace",
)
GO_MODULES = PackageManager("go", GO, (), "", "go mod download", test_command="go test ./...")

# The first manager of a language that has its lockfile is selected.
PACKAGE_MANAGERS = (UV, POETRY, PIP, PNPM, YARN_CLASSIC, YARN_BERRY, BUN, NPM, CARGO, GO_MODULES)
