"""What an install with registry credentials may fetch, read and record."""

import json
import os

import pytest

from support import write_files
from support.registries import REGISTRY_TOKEN
from travis.redact import Redactor
from travis.supervisor.sandbox.bubblewrap import get_unavailable_reason
from travis.traaviis.dependencies.projects import detect_projects
from travis.traaviis.dependencies.source_tree import SourceTree
from travis.workers.config import OrchestrationSettings
from travis.workers.dependencies import cache
from travis.workers.dependencies.config import InstallConfig
from travis.workers.dependencies.install_commands import InstallRunner
from travis.workers.dependencies.package_sources import select_downloadable_paths
from travis.workers.dependencies.registry_access import RegistryAccess, register_secrets

REGISTRY_URL, OTHER_URL = "https://registry.invalid", "https://other.invalid"
NODE_FILES = {"package.json": '{"dependencies": {"a": "1"}}'}
LOCKFILES = {
    "yarn.lock": f'# yarn lockfile v1\na@1:\n  resolved "{REGISTRY_URL}/a.tgz"\n',
    "pnpm-lock.yaml": f"a@1:\n  deprecated: see {OTHER_URL}/a\n  version: link:packages/a\n",
    "bun.lock": f'"a": ["a@1", "{REGISTRY_URL}/a.tgz"],\n',
    "bun.lockb": "\0a",
    "uv.lock": f'source = {{ editable = "." }}\nsource = {{ registry = "{REGISTRY_URL}/s" }}\n',
}


def make_tree(files):
    return SourceTree(files, lambda path: files.get(path, "").encode())


def is_downloaded(files, path, text):
    user_tree, tree = make_tree(files), make_tree(files | {path: text})
    (project,) = detect_projects(user_tree)
    paths = select_downloadable_paths(user_tree, tree, project, list(tree.content_ids))
    assert paths in ([], [path])
    return bool(paths)


@pytest.mark.parametrize(
    ("path", "text", "expected"),
    [
        ("package.json", '{"dependencies": {"a": "1", "@scope/b": "^2"}}', True),
        ("package.json", '{"dependencies": {"b": "owner/repository"}}', False),
        ("package.json", '{"dependencies": {"b": "owner\\u002frepository"}}', False),
        ("package.json", '{"dependencies": {"b": "https://example.invalid/${NPM_TOKEN}"}}', False),
        ("package.json", '{"pnpm": {"configDependencies": {"pnpm-plugin-b": "1"}}}', False),
        (".npmrc", "registry=x", False),
    ],
)
def test_a_manifest_with_a_new_source_gets_no_credentials(path, text, expected):
    assert is_downloaded(NODE_FILES, path, text) == expected


@pytest.mark.parametrize(
    ("package", "expected"),
    [
        ({"resolved": f"{REGISTRY_URL}/b.tgz", "dependencies": {"path": "1", "url": "1"}}, True),
        ({"funding": {"url": f"{OTHER_URL}/b"}, "deprecated": f'See "{OTHER_URL}"'}, True),
        ({"resolved": f"git+{REGISTRY_URL}/b"}, False),
        ({"resolved": f"{OTHER_URL}/b.tgz"}, False),
        ({"resolved": f"{REGISTRY_URL},@other.invalid/b.tgz"}, False),
        ({"resolved": "http://registry.invalid/b.tgz"}, False),
        ({"resolved": "owner/repository"}, False),
        ({"resolved": "/directory-b", "link": True}, False),
        ({"version": "file:b.tgz"}, False),
        ({"dependencies": {"funding": f"{OTHER_URL}/b.tgz"}}, False),
    ],
)
def test_an_npm_lockfile_with_a_new_source_gets_no_credentials(package, expected):
    packages = {"node_modules/a": {"resolved": f"{REGISTRY_URL}/a.tgz", "funding": f"{OTHER_URL}/"}}
    files = NODE_FILES | {"package-lock.json": json.dumps({"packages": packages})}
    text = json.dumps({"packages": packages | {"node_modules/b": package}})
    assert is_downloaded(files, "package-lock.json", text) == expected


@pytest.mark.parametrize(
    ("path", "added_text", "expected"),
    [
        ("yarn.lock", f'vfile@1:\n  resolved "{REGISTRY_URL}/vfile.tgz#ab"', True),
        ("yarn.lock", f'b@1:\n  resolved "{OTHER_URL}/b.tgz"', False),
        ("yarn.lock", 'resolution: "b@npm:1::__archiveUrl=https%3A%2F%2Fother.invalid"', False),
        ("yarn.lock", 'resolution: "b@portal:b"', False),
        ("yarn.lock", 'resolution: "b@patch:b#b.patch"', False),
        ("pnpm-lock.yaml", "require-directory@1:\n  resolution: {integrity: sha512-a/b}", True),
        ("pnpm-lock.yaml", f"resolution: {{tarball: {OTHER_URL}/b.tgz}}", False),
        ("pnpm-lock.yaml", "resolution: {directory: b, type: directory}", False),
        ("pnpm-lock.yaml", "  version: link:b", False),
        ("pnpm-lock.yaml", "configDependencies:\n  pnpm-plugin-b:", False),
        ("bun.lock", f'"b": ["b@1", "{REGISTRY_URL}/b.tgz"],', True),
        ("bun.lock", '"b": ["b@/b.tgz"],', False),
        ("bun.lockb", "b", False),
        ("uv.lock", f'sdist = {{ url = "{REGISTRY_URL}/b.tar.gz" }}', True),
        ("uv.lock", f'sdist = {{ url = "{OTHER_URL}/b.tar.gz" }}', False),
        ("uv.lock", 'source = { path = "b.whl" }', False),
    ],
)
def test_another_lockfile_with_a_new_source_gets_no_credentials(path, added_text, expected):
    manifests = {"pyproject.toml": "[project]"} if path == "uv.lock" else NODE_FILES
    files = manifests | {path: LOCKFILES[path]}
    assert is_downloaded(files, path, files[path] + added_text) == expected


@pytest.mark.parametrize(
    ("setting", "url", "expected_url"),
    [
        ("registry={}", f"https://user:{REGISTRY_TOKEN}@host/", "https://host/"),
        ("registry={}", "https://user:short@host/", "https://host/"),
        ("registry={}", f"https://{REGISTRY_TOKEN}@host/", "https://host/"),
        (f"_authToken={REGISTRY_TOKEN}", f"https://host/{REGISTRY_TOKEN}", "https://host/redacted"),
    ],
)
def test_recorded_registry_urls_lose_their_credentials(tmp_path, setting, url, expected_url):
    redactor = Redactor()
    write_files(tmp_path, {".npmrc": setting.format(url)})
    register_secrets(redactor, [tmp_path / ".npmrc"], {})
    template = "default: {}\nexample: https://name:example@host/\n"
    files = {"node_modules/.modules.yaml": template.format(url)}
    path = write_files(cache.get_files_directory(tmp_path), files) / "node_modules/.modules.yaml"
    cache.redact_installed_files(tmp_path, redactor)
    assert path.read_text() == template.format(expected_url)


@pytest.mark.skipif(bool(get_unavailable_reason()), reason="needs bubblewrap")
async def test_an_install_with_credentials_reads_no_cache_that_workers_write(home):
    paths = (".cache/prisma/engine", ".npm/_npx/program")
    write_files(home, dict.fromkeys(paths, "worker's") | {"checkout/file": ""})
    env = {"HOME": str(home), "PATH": os.environ["PATH"]}
    config = InstallConfig(str(home / "checkout"), "", OrchestrationSettings(), env, "guarded")
    (project,) = detect_projects(make_tree(NODE_FILES | {"bun.lock": ""}))
    access = RegistryAccess([], {}, {}, has_credentials=True)
    runner = InstallRunner(config, project, access, home / "checkout", home / "private", {})
    await runner.run_command(f"cat ~/{paths[0]} ~/{paths[1]} >file; :", is_trusted=True)
    assert (home / "checkout/file").read_text() == ""
