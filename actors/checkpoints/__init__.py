"""Workspace checkpoints, which `/undo`, `/redo`, `/diff` and `/tree` use."""
