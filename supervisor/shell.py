"""The shell that runs the user's and the model's commands."""

import os

# `shutil.which` would load three compression libraries into every agent.
_BASH_PATHS = (os.path.join(directory, "bash") for directory in os.get_exec_path())
SHELL = next((p for p in _BASH_PATHS if os.path.isfile(p) and os.access(p, os.X_OK)), "/bin/sh")
