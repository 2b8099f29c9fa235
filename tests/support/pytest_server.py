"""Run `pytest` in processes that are forked after its imports, which take most of a short run.

See `command_server.py`. Each fork loads `sitecustomize` from its own PYTHONPATH, so the gate's
hooks are installed as in a new interpreter.
"""

import gc
import importlib
import os
import socket
import sys

import pytest
from _pytest.config import default_plugins

# What pytest and the gate's hooks import during a run.
PRELOADED_MODULES = (
    "coverage",
    "doctest",
    "faulthandler",
    "pdb",
    "pkgutil",
    "pygments.lexers.diff",
    "runpy",
)


def load_site_customization():
    sys.path[:0] = filter(None, os.environ.get("PYTHONPATH", "").split(os.pathsep))
    sys.dont_write_bytecode = bool(os.environ.get("PYTHONDONTWRITEBYTECODE"))
    del sys.modules["sitecustomize"]
    importlib.import_module("sitecustomize")


if __name__ == "__main__":
    sys.path.insert(0, os.path.dirname(__file__))
    from command_server import serve_commands

    del sys.path[0]
    for name in (*PRELOADED_MODULES, *(f"_pytest.{plugin}" for plugin in default_plugins)):
        importlib.import_module(name)
    gc.freeze()
    sys.argv = serve_commands(socket.socket(fileno=int(sys.argv[1])))
    load_site_customization()
    sys.exit(pytest.main())
