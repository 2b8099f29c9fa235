"""Import a project from the current checkout, even if another checkout is installed editable.

It runs in the user's own interpreters, so it must stay compatible with Python 3.7.
"""

from __future__ import annotations

import os
import sys
from importlib.machinery import ModuleSpec, PathFinder

_REDIRECT_DIRECTORY = os.path.dirname(__file__)
# The current checkout, then the others, innermost first.
_TARGET_CHECKOUT, *_OTHER_CHECKOUTS = os.environ.get("TRAVIS234_CHECKOUTS", "").split("\n")


def _is_within(path: str, directory: str) -> bool:
    return (path + os.sep).startswith(directory + os.sep)


def _redirect_path(path: str) -> str:
    real_path = os.path.realpath(path)
    source_checkout = next(
        (directory for directory in _OTHER_CHECKOUTS if _is_within(real_path, directory)), None
    )
    if (
        source_checkout is None
        or not os.path.isabs(path)
        or _is_within(real_path, _TARGET_CHECKOUT)
        or path == _REDIRECT_DIRECTORY
    ):
        return path
    prefixes = map(os.path.realpath, (sys.prefix, sys.base_prefix))
    if "-packages" + os.sep in real_path + os.sep or any(
        _is_within(p, source_checkout) and _is_within(real_path, p) for p in prefixes
    ):
        return path  # a virtual environment inside the checkout
    return _TARGET_CHECKOUT + real_path[len(source_checkout) :]


class _RedirectFinder:
    """Redirect editable installs that use a custom finder instead of a `sys.path` entry."""

    def find_spec(self, name: str, path: object = None, target: object = None) -> ModuleSpec | None:
        for finder in sys.meta_path:
            if finder is self or not hasattr(finder, "find_spec"):
                continue
            spec = finder.find_spec(name, path, target)  # type: ignore[arg-type]
            if spec is None:
                continue
            locations = [spec.origin] if spec.has_location else spec.submodule_search_locations
            redirected_paths = [
                _redirect_path(p) for p in locations or () if p and _redirect_path(p) != p
            ]
            redirected_paths = redirected_paths or _find_checkout_sources(name, spec)
            return _build_module_spec(name, redirected_paths[0], spec) if redirected_paths else spec
        return None


def _find_checkout_sources(name: str, spec: ModuleSpec) -> list[str]:
    """Return the checkout's source files for `name`, if `spec` is a non-editable install."""
    origin = spec.origin or ""
    if "." in name or "-packages" + os.sep not in origin or _is_within(origin, _TARGET_CHECKOUT):
        return []
    path_templates = ("src/{}/__init__.py", "src/{}.py", "{}/__init__.py")
    return list(
        filter(
            os.path.isfile,
            (os.path.join(_TARGET_CHECKOUT, template.format(name)) for template in path_templates),
        )
    )


def _build_module_spec(name: str, location: str, original: ModuleSpec) -> ModuleSpec | None:
    from importlib.util import spec_from_file_location

    if not os.path.exists(location):
        raise ModuleNotFoundError(f"No module named {name!r} in {_TARGET_CHECKOUT}", name=name)
    if original.has_location:
        return spec_from_file_location(name, location)
    namespace = ModuleSpec(name, None, is_package=True)
    namespace.submodule_search_locations = [location]
    return namespace


if __name__ == "sitecustomize":
    sys.path[:] = [_redirect_path(entry) for entry in sys.path if entry != _REDIRECT_DIRECTORY]
    sys.meta_path.insert(0, _RedirectFinder())
    _shadowed_spec = PathFinder.find_spec("sitecustomize")
    if _shadowed_spec and _shadowed_spec.origin:  # the sitecustomize that this one shadows
        import runpy

        runpy.run_path(_shadowed_spec.origin, run_name="sitecustomize")
