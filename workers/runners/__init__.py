"""Worker types: the runners that execute a task's turns."""
