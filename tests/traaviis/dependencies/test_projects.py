import json
import random

import pytest

from support import make_repo, run_git, write_files
from travis.traaviis.dependencies.manifest_paths import has_manifest
from travis.traaviis.dependencies.projects import (
    MAX_PROJECTS,
    detect_projects,
    get_install_inputs,
    is_needed_by_checks,
    list_test_commands,
)
from travis.traaviis.dependencies.source_tree import SourceTree, read_commit_tree

PIP = "python3 -m venv .venv && .venv/bin/pip install"
PYPROJECT = '[project]\nname = "app"\n'
PYTEST_FILE = {"tests/test_app.py": "def test_app(): ...\n"}


def make_tree(files):
    return SourceTree(files, lambda path: files[path].encode() if path in files else None)


def make_package(test="jest", **fields):
    return json.dumps({"scripts": {"test": test}, "devDependencies": {"jest": "1"}} | fields)


def detect_commands(files):
    """Return (the first install command of each project, the test commands)."""
    projects = detect_projects(tree := make_tree(files))
    installs = [p.format_command(p.install_commands[0]) for p in projects if p.install_commands]
    return installs, list_test_commands(tree, projects)


CASES = {
    "no manifest": (PYTEST_FILE, [], []),
    "Makefile": ({"Makefile": "all:\ntest: all\n\t./run\n"}, [], ["make test"]),
    "npm without a lockfile": (
        {"package.json": make_package()},
        ["npm install --no-audit"],
        ["npm test"],
    ),
    "no dependencies": ({"package.json": make_package(devDependencies={})}, [], ["npm test"]),
    "placeholder script": (
        {"package.json": make_package('echo "Error: no test specified"'), "yarn.lock": ""},
        ["yarn install --frozen-lockfile"],
        [],
    ),
    "watching script": (
        {
            "package.json": make_package(scripts={"test": "jest --watch", "test:ci": "jest"}),
            "bun.lock": "",
        },
        ["bun install --frozen-lockfile"],
        ["bun run test:ci"],
    ),
    "packageManager outranks a lockfile": (
        {"package.json": make_package(packageManager="yarn@4.1.0"), "package-lock.json": ""},
        ["yarn install --no-immutable"],
        ["yarn test"],
    ),
    "workspace with no root script": (
        {
            "package.json": "{}",
            "pnpm-workspace.yaml": "",
            "pnpm-lock.yaml": "",
            "packages/a/package.json": make_package(),
            "examples/b/package.json": make_package(),
            "examples/b/yarn.lock": "",
        },
        ["pnpm install --frozen-lockfile"],
        ["pnpm --recursive test"],
    ),
    "several languages": (
        {
            "api/pyproject.toml": PYPROJECT + '[dependency-groups]\ntest = ["pytest"]\n',
            "api/uv.lock": "",
            "api/test_api.py": "",
            "my web/package.json": make_package(),
            "my web/package-lock.json": "",
        },
        [
            "cd api && uv sync --locked --group test",
            "cd 'my web' && npm ci --prefer-offline --no-audit",
        ],
        ["cd api && .venv/bin/python -m pytest", "cd 'my web' && npm test"],
    ),
    "Poetry with an optional group": (
        {
            "pyproject.toml": "[tool.poetry.group.test]\noptional = true\n",
            "poetry.lock": 'name = "pytest"',
            **PYTEST_FILE,
        },
        ["poetry install --with test"],
        ["python -m pytest"],
    ),
    "pip with an extra and nested groups": (
        {
            "pyproject.toml": PYPROJECT
            + '[project.optional-dependencies]\ntests = ["a"]\ndev = ["b"]\n'
            + '[dependency-groups]\ndev = ["c>1", {include-group = "x"}]\n'
            + 'x = ["d", {include-group = "dev"}]\n',
            **PYTEST_FILE,
        },
        [f"{PIP} -e '.[tests]' 'c>1' d pytest"],
        ["python -m pytest"],
    ),
    "requirements files and Django": (
        {
            "requirements.txt": "",
            "requirements-dev.txt": "",
            "requirements-docs.txt": "",
            "manage.py": "",
            "app/tests.py": "",
        },
        [f"{PIP} -r requirements.txt -r requirements-dev.txt"],
        ["python manage.py test"],
    ),
    "tox and unittest": (
        {
            "setup.py": "setup(name='app')",
            "tox.ini": "[testenv]\ndeps =\n  mock>=1  # why\n  py27: six\n",
            "tests/test_app.py": "import unittest\n",
        },
        [f"{PIP} -e . 'mock>=1'"],
        ["python -m unittest discover -s tests"],
    ),
    "only tool settings": (
        {"pyproject.toml": "[tool.pytest]\n", **PYTEST_FILE},
        [],
        ["python3 -m pytest"],
    ),
    "Cargo workspace": (
        {"Cargo.toml": "[workspace]\n", "Cargo.lock": "", "a/Cargo.toml": "[package]\n"},
        ["cargo fetch --locked"],
        ["cargo test --workspace"],
    ),
    "Go modules": (
        {
            "go.mod": "require x v1\n",
            "a_test.go": "",
            "v2/go.mod": "",
            "v2/a_test.go": "",
            "tools/go.mod": "",
        },
        ["go mod download"],
        ["go test ./...", "cd v2 && go test ./..."],
    ),
    "vendored Go": ({"go.mod": "require x v1\n", "vendor/modules.txt": ""}, [], []),
}


@pytest.mark.parametrize("case", CASES)
def test_commands_are_detected_whatever_the_line_endings(case):
    files, *expected = CASES[case]
    assert list(detect_commands(files)) == expected
    windows_files = {path: "\ufeff" + text.replace("\n", "\r\n") for path, text in files.items()}
    assert list(detect_commands(windows_files)) == expected


def test_a_damaged_manifest_is_a_problem_and_never_an_exception():
    generator, problem_count = random.Random(1), 0
    for files, *_ in list(CASES.values()) * 20:
        path = generator.choice(list(files))
        index = generator.randint(0, len(files[path]))
        insertion = generator.choice(["[", "]", '"', "{", "=1", "null", "\0", "\n"])
        damaged_files = files | {path: files[path][:index] + insertion + files[path][index + 1 :]}
        problems = [p.problem for p in detect_projects(make_tree(damaged_files)) if p.problem]
        assert all(problem.startswith(path) for problem in problems)
        problem_count += len(problems)
    assert problem_count > 20


def test_install_inputs_are_manifests_and_copied_sources_but_not_other_sources():
    input_files = {
        "package.json": make_package(dependencies={"lib": "file:./lib", "self": "file:."}),
        ".npmrc": "",
        "patches/jest.patch": "",
        "lib/index.js": "",
    }
    tree = make_tree(input_files | {"index.js": "", "library.js": ""})
    (project,) = detect_projects(tree)
    assert get_install_inputs(tree, project) == input_files


def test_a_project_is_needed_only_by_checks_that_use_its_language():
    tree = make_tree({"package.json": make_package(), "Makefile": "test:\n\tnpx jest\n"})
    (project,) = detect_projects(tree)
    assert is_needed_by_checks(tree, project, ["make test"])
    assert not is_needed_by_checks(tree, project, ["pytest -q"])


def test_the_outermost_projects_are_kept_beyond_the_limit():
    files = {f"a/{index}/package.json": make_package() for index in range(50)}
    projects = detect_projects(make_tree(files | {"z/requirements.txt": ""}))
    assert (len(projects), projects[0].directory) == (MAX_PROJECTS, "z")


def test_a_manifest_may_be_a_symlink(tmp_path):
    write_files(tmp_path, {"config/base.json": make_package()})
    assert not has_manifest(tmp_path)
    (tmp_path / "package.json").symlink_to("config/base.json")
    (project,) = detect_projects(read_commit_tree(make_repo(tmp_path, {}), "HEAD"))
    assert has_manifest(tmp_path) and project.test_command == "npm test"


def test_projects_outside_a_sparse_checkout_are_left_out(tmp_path):
    repo = make_repo(tmp_path, {f"{name}/package.json": make_package() for name in ("app", "lib")})
    run_git(repo, "sparse-checkout", "set", "app")
    assert [p.directory for p in detect_projects(read_commit_tree(repo, "HEAD"))] == ["app"]
