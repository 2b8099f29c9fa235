import json
import os
import shutil
import zipfile
from contextlib import suppress
from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st

from support import commit_files, make_repo, run_git, save_settings, write_files
from support.agents import open_test_agent, record_events, submit_lines
from support.extensions import (
    ScriptedScreen,
    get_notice_text,
    observations,
    open_agent_with_extensions,
)
from travis.actors.commands.registry import CommandRegistry
from travis.actors.packages.manager import PackageManager
from travis.actors.packages.sources import parse_source
from travis.actors.prompts.search_paths import get_search_paths
from travis.actors.types.events import Notice
from travis.errors import TravisError
from travis.settings import load_project


def make_manager(directory, local=False, approve=None):
    return PackageManager(load_project(directory, approve), directory, local, offline=True)


def read_package_resources(directory, kind="prompts", approve=None):
    """Return the text of each file of `kind` that an installed package provides."""
    search_paths = [
        p for p in get_search_paths(load_project(directory, approve), kind) if "packages" in p.parts
    ]
    files = (
        f
        for search_path in search_paths
        for f in (search_path.rglob("*") if search_path.is_dir() else [search_path])
    )
    return [file.read_text() for file in files]


def build_wheel(directory, name, files, *requires):
    dist_info = f"{name}-1.0.dist-info"
    requirements = "".join(f"Requires-Dist: {other}\n" for other in requires)
    metadata = f"Metadata-Version: 2.1\nName: {name}\nVersion: 1.0\n"
    files |= {
        f"{dist_info}/METADATA": metadata + requirements,
        f"{dist_info}/WHEEL": "Wheel-Version: 1.0\nRoot-Is-Purelib: true\nTag: py3-none-any\n",
        f"{dist_info}/RECORD": "",
    }
    with zipfile.ZipFile(directory / f"{name}-1.0-py3-none-any.whl", "w") as archive:
        for path, text in files.items():
            archive.writestr(path, text)


async def test_local_package_is_managed_from_any_directory(tmp_path, home):
    save_settings(theme="kept")
    source = write_files(tmp_path / "my tools", {"prompts/a.md": "one", ".env": "KEY=1"})
    await make_manager(tmp_path).install("./my tools/")
    write_files(source, {"prompts/a.md": "two"})
    [row] = make_manager(home).list_installed()
    assert (read_package_resources(home), row["source"]) == (["one"], str(source))
    assert not Path(row["path"], ".env").exists()
    await make_manager(home).update()
    assert read_package_resources(home) == ["two"]
    await make_manager(home).remove("my-tools")
    assert load_project(home).user_settings.values == {"theme": "kept", "packages": []}
    assert not Path(row["path"]).exists()


async def test_git_revision_is_pinned_until_replaced(tmp_path):
    repo = make_repo(tmp_path / "tools.git", {"roles/a.json": "one"})
    run_git(repo, "tag", "v1")
    commit_files(repo, {"roles/a.json": "two"})
    await make_manager(tmp_path).install(f"git+file://{repo}@v1")
    assert read_package_resources(tmp_path, "roles") == ["one"]
    with pytest.raises(TravisError, match="git failed"):
        await make_manager(tmp_path).install(f"git+file://{repo}@v9")
    assert read_package_resources(tmp_path, "roles") == ["one"]
    await make_manager(tmp_path).install(f"git+file://{repo}")
    assert (
        read_package_resources(tmp_path, "roles"),
        len(make_manager(tmp_path).get_sources()),
    ) == (["two"], 1)


async def test_git_checkout_never_uses_enclosing_repository(tmp_path, monkeypatch):
    source = make_repo(tmp_path / "tools.git", {"roles/a.json": "one"})
    project = make_repo(tmp_path / "project", {"a.txt": "one"})
    for repository in (source, project):
        run_git(repository, "tag", "v1")
    commit_files(project, {"a.txt": "two"})
    # This git loses the clone's repository, so a search would find the project's.
    script = f'#!/bin/sh\n{shutil.which("git")} "$@" || exit\nrm -rf new/.git'
    write_files(tmp_path, {"bin/git": script})
    (tmp_path / "bin/git").chmod(0o755)
    monkeypatch.setenv("PATH", f"{tmp_path}/bin:{os.environ['PATH']}")
    with pytest.raises(TravisError, match="not a git repository") as error_info:
        await make_manager(project, local=True, approve=True).install(f"git+file://{source}@v1")
    assert error_info.value.code == "cannot_fetch"
    assert (project / "a.txt").read_text() == "two"


async def test_wheel_dependency_is_importable_but_its_extensions_are_not_loaded(
    model, tmp_path, monkeypatch
):
    code = "import helper_lib\nfrom support.extensions import observations\n"
    code += "def extension(travis): observations.append(helper_lib.N)"
    build_wheel(tmp_path, "helper_lib", {"helper_lib/__init__.py": "N=7", "extensions/x.py": "1/0"})
    files = {"tools/extensions/__init__.py": "", "tools/extensions/main.py": code}
    build_wheel(tmp_path, "tools", files, "helper_lib")
    monkeypatch.setenv("PIP_FIND_LINKS", str(tmp_path))
    await make_manager(tmp_path).install("tools-1.0-py3-none-any.whl")
    assert make_manager(tmp_path).list_installed()[0]["version"] == "1.0"
    async with open_agent_with_extensions(tmp_path) as agent:
        assert (observations, get_notice_text(agent)) == ([7], "")


@pytest.mark.parametrize(
    "manifest",
    [
        {"package.json": '\ufeff{"version": "2", "travis": {"prompts": "own/a.md"}}'},
        {"pyproject.toml": '[project]\r\nversion = "2"\r\n[tool.travis234]\r\nprompts = ["own"]'},
        {"pyproject.toml": '[tool.travis]\nprompts = "own"', "package.json": '{"version": "2"}'},
    ],
)
async def test_manifest_overrides_only_declared_resource_kinds(tmp_path, manifest):
    files = {"own/a.md": "named", "prompts/b.md": "usual", "themes/t.json": "theme"}
    write_files(tmp_path / "p", files | manifest)
    await make_manager(tmp_path).install("p")
    assert (read_package_resources(tmp_path), read_package_resources(tmp_path, "themes")) == (
        ["named"],
        ["theme"],
    )
    assert make_manager(tmp_path).list_installed()[0]["version"] == "2"


@pytest.mark.parametrize(
    ("invalid_files", "cause"),
    [
        ({"package.json": '{"travis": {"prompts": ".."}}'}, "outside the package"),
        ({"package.json": '{"travis": {"prompts": "gone"}}'}, "does not exist"),
        ({"package.json": '{"travis": {"prompts": 1}}'}, "list of paths"),
        ({"package.json": '{"travis": ["prompts"]}'}, "list of paths"),
        ({"package.json": '{"travis": {"prompts": []}}'}, "has no manifest entry"),
        ({"pyproject.toml": "[tool"}, "not valid"),
        (None, "symlink out of the package"),
    ],
)
async def test_invalid_update_keeps_installed_package(tmp_path, invalid_files, cause):
    source = write_files(tmp_path / "p", {"prompts/a.md": "good"})
    await make_manager(tmp_path).install("p")
    write_files(source, {"prompts/a.md": "bad", **(invalid_files or {})})
    if not invalid_files:
        (source / "prompts/link.md").symlink_to(write_files(tmp_path, {"private": ""}) / "private")
    with pytest.raises(TravisError, match=cause):
        await make_manager(tmp_path).update("p")
    assert read_package_resources(tmp_path) == ["good"]


async def test_package_is_restored_after_interrupted_update(tmp_path):
    write_files(tmp_path / "p", {"prompts/a.md": "good"})
    await make_manager(tmp_path).install("p")
    directory = Path(make_manager(tmp_path).list_installed()[0]["path"])
    os.renames(directory, directory.with_name(".work") / "replaced" / directory.name)
    shutil.rmtree(tmp_path / "p")
    with pytest.raises(TravisError):
        await make_manager(tmp_path).update()
    assert read_package_resources(tmp_path) == ["good"]


async def test_project_packages_require_trust_and_install_in_clone(model, tmp_path):
    project = write_files(tmp_path / "one", {"prompts/a.md": "ours"})
    with pytest.raises(TravisError, match="not trusted"):
        make_manager(project, local=True)
    await make_manager(project, True, True).install(".")
    assert (read_package_resources(project), read_package_resources(project, approve=True)) == (
        [],
        ["ours"],
    )
    clone = shutil.copytree(project, tmp_path / "two", ignore=shutil.ignore_patterns("packages"))
    shutil.rmtree(project)
    async with open_test_agent(clone, True) as agent:
        assert (
            "not installed. Run `travis234 update --local`" in record_events(agent, Notice)[0].text
        )
        await submit_lines(agent, "/update --local")
    assert read_package_resources(clone, approve=True) == ["ours"]


async def test_disabled_package_provides_no_resources_and_stays_in_settings(tmp_path):
    for name in "pq":
        write_files(tmp_path / name, {"prompts/a.md": name})
    await make_manager(tmp_path).install("p")
    save_settings(packages=[entry := {"source": str(tmp_path / "p"), "enabled": False}])
    await make_manager(tmp_path).install("q")
    assert (
        read_package_resources(tmp_path),
        load_project(tmp_path).user_settings.values["packages"][0],
    ) == (
        ["q"],
        entry,
    )


async def test_the_chat_asks_before_it_installs(model, tmp_path):
    write_files(tmp_path / "p", {"prompts/hi.md": "Hi"})
    async with open_test_agent(tmp_path, screen=ScriptedScreen(False, True)) as agent:
        assert (await submit_lines(agent, "/install p", "/packages")).data == []
        await submit_lines(agent, "/install 'p'", "/reload")
        assert "hi" in agent.get_component(CommandRegistry).get_all()


async def test_an_installer_gets_no_credentials(tmp_path, monkeypatch):
    write_files(tmp_path, {"bin/git": f"#!/bin/sh\nenv > '{tmp_path}/env'; exit 1"})
    (tmp_path / "bin/git").chmod(0o755)
    monkeypatch.setenv("PATH", f"{tmp_path}/bin:{os.environ['PATH']}")
    monkeypatch.setenv("TRAVIS234_TOOL_ENV_PASSTHROUGH", "OPENAI_API_KEY")
    for name in ("OPENAI_API_KEY", "GITHUB_TOKEN", "AWS_SECRET_ACCESS_KEY", "SSH_AUTH_SOCK"):
        monkeypatch.setenv(name, "marked")
    with pytest.raises(TravisError):
        await make_manager(tmp_path).install("git+./repo")
    lines = (tmp_path / "env").read_text().splitlines()
    assert [line for line in lines if line.endswith("=marked")] == ["SSH_AUTH_SOCK=marked"]


@pytest.mark.parametrize(
    ("source", "cause"),
    [
        ("git+https://example.invalid/a.git", "--offline"),
        ("some-name==1", "--offline"),
        ("git+https://me:word@example.invalid/a.git", "Credentials in the URL"),
        ("./absent", "is not an existing directory"),
        ("--index-url=x", "is not an existing directory"),
        ("git+--upload-pack=x", "is not an existing directory"),
    ],
)
async def test_rejected_source_leaves_settings_unchanged(tmp_path, source, cause):
    with pytest.raises(TravisError, match=cause):
        await make_manager(tmp_path).install(source)
    assert load_project(tmp_path).user_settings.values == {}


async def test_package_installed_by_travis234_is_loaded_and_updated(tmp_path, home):
    source = write_files(tmp_path / "pk", {"prompts/a.md": "new"})
    origin = {"raw": "./pk", "kind": "local", "location": str(source), "revision": None}
    metadata_json = json.dumps({"source": origin, "scope": "global", "version": None})
    files = {".travis-package.json": metadata_json, "prompts/a.md": "old"}
    write_files(home / ".travis234/agent/packages/pk-a71ad43105", files)
    save_settings(packages=["./pk"])
    assert read_package_resources(home) == ["old"]
    await make_manager(home).update()
    assert read_package_resources(home) == ["new"]


@given(st.lists(st.sampled_from(["git+", "ssh://", "..", ".git", *"/@-=~ a\0é"])).map("".join))
def test_parsed_source_has_safe_directory_name_and_no_option_prefix(text):
    with suppress(TravisError):
        source = parse_source(text, Path("/absent"))
        assert "/" not in source.directory_name and source.directory_name[0] != "."
        assert not any(part.startswith("-") for part in (source.location, source.revision or ""))
