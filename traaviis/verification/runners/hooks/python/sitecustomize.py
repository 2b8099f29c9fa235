"""Load `python_hooks.py`, then the `sitecustomize` that this module shadows."""

import os
import sys
from importlib.machinery import PathFinder


def _load_hooks() -> None:
    directory = os.path.dirname(__file__)
    sys.path[:] = [entry for entry in sys.path if entry != directory]
    shadowed_spec = PathFinder.find_spec("sitecustomize")
    hooks_directory = os.path.dirname(directory)
    with open(os.path.join(hooks_directory, "python_hooks.py"), "rb") as file:
        # Coverage tools do not measure code whose file name is in angle brackets.
        code = compile(file.read(), "<travis234 test hooks>", "exec")
    module = type(sys)("travis234_test_hooks")
    exec(code, vars(module))
    module.install_hooks(hooks_directory)
    if shadowed_spec and shadowed_spec.origin:
        # `runpy` would import 15 modules in each Python process.
        code = shadowed_spec.loader.get_code("sitecustomize")  # type: ignore[union-attr]
        exec(code, {"__name__": "sitecustomize", "__file__": shadowed_spec.origin})


_load_hooks()
