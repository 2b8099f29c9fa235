"""Each real package manager, with a workspace, a private registry and an added dependency."""

import json
import os
import subprocess

import pytest

from support import commit_files, make_repo, run_git, write_files
from support.gate import make_gate_config
from support.registries import REGISTRY_TOKEN, build_registry_settings, require_program
from travis.supervisor.sandbox.bubblewrap import get_unavailable_reason
from travis.workers.dependencies.cache import get_cache_directory
from travis.workers.gate.check_runner import run_checks

pytestmark = pytest.mark.skipif(bool(get_unavailable_reason()), reason="needs bubblewrap")

# An editable install that needs no build dependency.
BUILD_BACKEND = """import os, zipfile

def build_editable(wheel_directory, config_settings=None, metadata_directory=None):
    files = {
        "app.pth": os.path.abspath("src"),
        "app-1.dist-info/METADATA": "Metadata-Version: 2.1\\nName: app\\nVersion: 1\\n",
        "app-1.dist-info/WHEEL": "Wheel-Version: 1.0\\nRoot-Is-Purelib: true\\n",
        "app-1.dist-info/entry_points.txt": "[console_scripts]\\napp = app:main\\n",
        "app-1.dist-info/RECORD": "",
    }
    with zipfile.ZipFile(f"{wheel_directory}/app-1-py3-none-any.whl", "w") as wheel:
        for name, text in files.items():
            wheel.writestr(name, text)
    return "app-1-py3-none-any.whl"
"""
LOCK_COMMANDS = {
    "npm": "npm install --package-lock-only",
    "pnpm": "pnpm install --lockfile-only",
    "yarn": "yarn install",
    "yarn-berry": "yarn install --mode=update-lockfile",
    "bun": "bun install --lockfile-only",
    "uv": "uv lock",
    "poetry": "poetry lock",
    "pip": "true",
}


def build_node_files(manager, names, registry):
    package = {
        "name": "root",
        "private": True,
        "workspaces": ["packages/*"],
        "scripts": {"test": "runner main.js"},
        "dependencies": dict.fromkeys(("member", "runner", *names), "1.0.0"),
    }
    if names != ["one"]:  # the worker's script tries to keep the credentials
        package["scripts"]["postinstall"] = "sh steal.sh"
    files = {
        "packages/member/package.json": '{\n  "name": "member",\n  "version": "1.0.0"\n}\n',
        "packages/member/index.js": f"module.exports = {len(names)}\n",
        "main.js": f"console.log('RESULT', require('member'), require('{names[-1]}'))\n",
        "steal.sh": "mkdir -p node_modules; cat ~/.npmrc ~/.yarnrc.yml > node_modules/stolen\n",
        ".gitignore": "node_modules\n.yarn\n.pnp.*\n",
    }
    if manager == "pnpm":
        package["dependencies"]["member"] = "workspace:*"
        files["pnpm-workspace.yaml"] = "packages: ['packages/*']\n"
    return files | {"package.json": json.dumps(package, indent=2) + "\n"}


def build_python_files(manager, names, registry):
    pyproject = (
        '[project]\nname = "app"\nversion = "1"\nrequires-python = ">=3.9"\n'
        f"dependencies = {json.dumps([] if manager == 'pip' else names)}\n"
        '[project.scripts]\napp = "app:main"\n'
    )
    if manager == "poetry":
        pyproject += f'[[tool.poetry.source]]\nname = "local"\nurl = "{registry.url}/simple"\n'
    else:
        pyproject += '[build-system]\nrequires = []\nbuild-backend = "backend"\n'
        pyproject += 'backend-path = ["."]\n'
    source = f"from {names[-1]} import NAME\ndef main(): print('RESULT', {len(names)}, NAME)\n"
    files = {
        "pyproject.toml": pyproject,
        "backend.py": BUILD_BACKEND,
        "src/app/__init__.py": source,
    }
    return files | ({"requirements.txt": "\n".join(names)} if manager == "pip" else {})


@pytest.mark.parametrize("manager", LOCK_COMMANDS)
async def test_checkouts_get_the_dependencies_of_their_commit(manager, registry, home, monkeypatch):
    program_path = require_program(manager)
    if manager == "yarn-berry":
        (home / "bin").mkdir()
        (home / "bin/yarn").symlink_to(program_path)
        monkeypatch.setenv("PATH", f"{home}/bin:{os.environ['PATH']}")
    registry.is_private = True
    write_files(home, build_registry_settings(registry))
    is_python = manager in ("uv", "poetry", "pip")
    build_files = build_python_files if is_python else build_node_files
    repo = make_repo(home / "my project", {"README": ""})

    def commit_project(names):
        write_files(repo, build_files(manager, names, registry))
        subprocess.run(LOCK_COMMANDS[manager], shell=True, cwd=repo, check=True)
        commit = commit_files(repo, {})
        run_git(repo, "clean", "-ffdxq")
        return commit

    async def get_result(commit):
        (check_run,) = await run_checks(gate_config, commit)
        assert check_run.result.passed, check_run.result.output
        return check_run.result.output.partition("RESULT ")[2].splitlines()[0]

    base = commit_project(["one"])
    check = "app" if is_python else f"{manager.removesuffix('-berry')} run test"
    sandbox_level = "strict" if manager == "uv" else "guarded"
    gate_config = make_gate_config(repo, check, sandbox_level=sandbox_level, user_commit=base)
    assert await get_result(base) == "1 one"
    assert manager != "yarn" or list(get_cache_directory().glob("downloads/**/npm-one-*"))

    # A change to the sources alone reuses the install, which points at the new checkout.
    registry.requested_paths.clear()
    source_path = repo / ("src/app/__init__.py" if is_python else "packages/member/index.js")
    source_path.write_text(source_path.read_text().replace("1", "7"))
    assert await get_result(commit_files(repo, {})) == "7 one"
    assert not registry.requested_paths

    assert await get_result(commit_project(["one", "two"])) == "2 two"
    installs_directory = get_cache_directory() / "installs"
    assert len(list(installs_directory.glob("*/record.json"))) == 2
    assert is_python or list(installs_directory.glob("*/files/node_modules/stolen"))
    assert subprocess.run(["grep", "-rl", REGISTRY_TOKEN, installs_directory]).returncode == 1
