"""Reduce the start-up time of a command. These changes are process-wide, so the SDK makes none."""

import gc
import sys
from collections.abc import Sequence
from importlib.machinery import ModuleSpec, PathFinder, SourceFileLoader
from types import ModuleType

_HTTP2_MODULES = ("h2.config", "h2.connection", "h2.events", "h2.exceptions", "h2.settings")
# For each library module, its imports that Travis rarely or never uses. They become lazy imports,
# so every feature of the library still works. An entry that no longer applies has no effect.
LAZY_IMPORTS_BY_MODULE = {
    "certifi": ("certifi.core",),
    "click": ("click.formatting", "click.parser", "click.termui", "click.utils"),
    "click.core": ("click.formatting", "click.parser", "click.termui"),
    "ctypes.util": ("shutil", "tempfile"),
    "email._policybase": ("email", "email.utils"),
    "email.charset": ("email", "email.base64mime", "email.encoders", "email.quoprimime"),
    "email.message": ("email", "email._encoded_words", "quopri"),
    "http.client": ("email.parser",),
    "http.cookiejar": ("calendar",),
    "httpcore._async.http2": _HTTP2_MODULES,
    "httpcore._async.socks_proxy": ("socksio",),
    "httpcore._ssl": ("certifi",),
    "httpcore._sync.http2": _HTTP2_MODULES,
    "httpcore._sync.socks_proxy": ("socksio",),
    "httpx._content": ("json",),
    "httpx._main": (
        *("json", "pygments.lexers", "pygments.util", "rich.console", "rich.markup"),
        *("rich.progress", "rich.syntax", "rich.table"),
    ),
    "httpx._models": ("json",),
    "httpx._multipart": ("mimetypes",),
    "httpx._urlparse": ("idna",),
    "httpx._urls": ("idna",),
    "logging": ("traceback",),
    "msgspec": ("msgspec",),  # from . import inspect, json, toml, ...
    "msgspec.json": ("msgspec._json_schema",),
    "sortedcontainers.sortedlist": ("traceback",),
    "trio": (
        *("trio._dtls", "trio._file_io", "trio._highlevel_open_tcp_listeners"),
        *("trio._highlevel_serve_listeners", "trio._path"),
    ),
    "trio._core._thread_cache": ("traceback",),
    "trio._socket": ("idna",),
    "typing_extensions": ("inspect",),
    "urllib.request": ("email", "tempfile", "urllib.error", "urllib.response"),
}
_STARTUP_GC_COUNT = 30


class _LazyImportLoader(SourceFileLoader):
    def exec_module(self, module: ModuleType) -> None:
        vars(module)["__lazy_modules__"] = LAZY_IMPORTS_BY_MODULE[self.name]  # PEP 810
        super().exec_module(module)


class _LazyImportFinder:
    def find_spec(
        self, name: str, path: Sequence[str] | None, target: ModuleType | None = None
    ) -> ModuleSpec | None:
        spec = PathFinder.find_spec(name, path) if name in LAZY_IMPORTS_BY_MODULE else None
        if spec and isinstance(spec.loader, SourceFileLoader):
            spec.loader = _LazyImportLoader(name, spec.loader.path)
        return spec


def optimize_startup() -> None:
    sys.meta_path.insert(0, _LazyImportFinder())
    startup_collections = iter(range(_STARTUP_GC_COUNT))

    def freeze_startup_objects(phase: str, info: object) -> None:
        """Exclude the first objects, mostly modules that live until exit, from collections."""
        if phase == "start" and next(startup_collections, None) is not None:
            gc.freeze()

    gc.callbacks.append(freeze_startup_objects)
