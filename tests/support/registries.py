"""An npm registry and a Python index on loopback, with packages that are built in memory."""

import base64
import hashlib
import io
import json
import shutil
import sysconfig
import tarfile
import threading
import zipfile
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import unquote

import pytest

REGISTRY_TOKEN = "Zq7registry4Token9Value2"
_BASIC_CREDENTIALS = base64.b64encode(f"user:{REGISTRY_TOKEN}".encode()).decode()


def require_program(name):
    if not (path := shutil.which(name)):
        pytest.skip(f"{name} is not installed")
    return path


def build_npm_tarball(files):
    buffer = io.BytesIO()
    with tarfile.open(fileobj=buffer, mode="w:gz") as archive:
        for name, text in files.items():
            info = tarfile.TarInfo(f"package/{name}")
            info.size, info.mode = len(text.encode()), 0o755
            archive.addfile(info, io.BytesIO(text.encode()))
    return buffer.getvalue()


def build_wheel(name, files, entry_points=""):
    metadata_files = {
        "METADATA": f"Metadata-Version: 2.1\nName: {name}\nVersion: 1.0\n",
        "WHEEL": "Wheel-Version: 1.0\nRoot-Is-Purelib: true\nTag: py3-none-any\n",
        "entry_points.txt": f"[console_scripts]\n{entry_points}\n",
        "RECORD": "",
    }
    files = files | {f"{name}-1.0.dist-info/{key}": text for key, text in metadata_files.items()}
    files[f"{name}-1.0.dist-info/RECORD"] = "".join(f"{path},,\n" for path in files)
    buffer = io.BytesIO()
    with zipfile.ZipFile(buffer, "w") as archive:
        for path, text in files.items():
            archive.writestr(path, text)
    return buffer.getvalue()


class Registry:
    """Serves `routes`. If `is_private`, each request needs `REGISTRY_TOKEN`."""

    def __init__(self, port):
        self.url = f"http://127.0.0.1:{port}"
        self.routes, self.requested_paths, self.is_private = {}, [], False

    def add_npm_package(self, name, files, **fields):
        manifest = {"name": name, "version": "1.0.0", **fields}
        tarball = build_npm_tarball({"package.json": json.dumps(manifest), **files})
        tarball_path = f"/{name}/-/{name}-1.0.0.tgz"
        manifest["dist"] = {
            "tarball": self.url + tarball_path,
            "shasum": hashlib.sha1(tarball).hexdigest(),
            "integrity": "sha512-" + base64.b64encode(hashlib.sha512(tarball).digest()).decode(),
        }
        document = {
            "name": name,
            "dist-tags": {"latest": "1.0.0"},
            "versions": {"1.0.0": manifest},
            "time": dict.fromkeys(("1.0.0", "created", "modified"), "2020-01-01T00:00:00.000Z"),
        }
        self.routes[f"/{name}"] = "application/json", json.dumps(document).encode()
        self.routes[tarball_path] = "application/octet-stream", tarball

    def add_wheel(self, name, files, entry_points=""):
        wheel, path = build_wheel(name, files, entry_points), f"/files/{name}-1.0-py3-none-any.whl"
        link = f'<a href="{path}#sha256={hashlib.sha256(wheel).hexdigest()}">{path[7:]}</a>'
        self.routes[f"/simple/{name}/"] = "text/html", link.encode()
        self.routes[path] = "application/octet-stream", wheel


def _add_default_packages(registry):
    tool = "#!/usr/bin/env node\nrequire(process.cwd() + '/' + process.argv[2])\n"
    registry.add_npm_package("runner", {"cli.js": tool}, bin={"runner": "cli.js"})
    for name in ("one", "two"):
        registry.add_npm_package(name, {"index.js": f"module.exports = '{name}'\n"})
        registry.add_wheel(name, {f"{name}.py": f"NAME = '{name}'\n"})
    # This makes the pytest that runs the tests importable, so that it need not be downloaded.
    path_file = {"host.pth": sysconfig.get_path("purelib") + "\n"}
    registry.add_wheel("pytest", path_file, "pytest = pytest:console_main")


@contextmanager
def serve_registry():
    class Handler(BaseHTTPRequestHandler):
        def do_GET(self):
            registry.requested_paths.append(path := unquote(self.path))
            content_type, body = registry.routes.get(path, ("application/json", b"{}"))
            status = 200 if path in registry.routes else 404
            credentials = self.headers.get("Authorization", "").partition(" ")[2]
            if registry.is_private and credentials not in (REGISTRY_TOKEN, _BASIC_CREDENTIALS):
                status, body = 401, b"{}"
            self.send_response(status)
            self.send_header("Content-Type", content_type)
            self.send_header("Content-Length", str(len(body)))
            if status == 200 and content_type == "application/octet-stream":
                self.send_header("Cache-Control", "max-age=86400")
            self.end_headers()
            if self.command == "GET":
                self.wfile.write(body)

        do_HEAD = do_GET

        def log_message(self, *args):
            pass

    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        registry = Registry(server.server_port)
        _add_default_packages(registry)
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        try:
            yield registry
        finally:
            server.shutdown()


def build_registry_settings(registry):
    """Return the files in HOME that point each package manager at `registry`."""
    host = registry.url.removeprefix("http://")
    index_url = (
        f"http://user:{REGISTRY_TOKEN}@{host}/simple"
        if registry.is_private
        else f"{registry.url}/simple"
    )
    files = {
        ".npmrc": f"registry={registry.url}/\nupdate-notifier=false\nfund=false\naudit=false\n",
        ".yarnrc": f'registry "{registry.url}/"\ndisable-self-update-check true\n',
        ".yarnrc.yml": (
            f'npmRegistryServer: "{registry.url}"\nunsafeHttpWhitelist: ["127.0.0.1"]\n'
            "enableTelemetry: false\n"
        ),
        ".config/pip/pip.conf": f"[global]\nindex-url = {index_url}\n",
        ".config/uv/uv.toml": f'[[index]]\nurl = "{index_url}"\ndefault = true\n',
    }
    if registry.is_private:
        files[".npmrc"] += f"//{host}/:_authToken={REGISTRY_TOKEN}\nalways-auth=true\n"
        files[".yarnrc.yml"] += f'npmAlwaysAuth: true\nnpmAuthToken: "{REGISTRY_TOKEN}"\n'
        files[".config/pypoetry/auth.toml"] = (
            f'[http-basic.local]\nusername = "user"\npassword = "{REGISTRY_TOKEN}"\n'
        )
    return files
