"""Build plan files."""

import json


def format_plan(*tasks):
    """Return TOML with one [[task]] table for each dict. The prompt defaults to "Make NAME."."""
    tables = []
    for task in tasks:
        fields = {"prompt": f"Make {task['name']}."} | task
        lines = [f"{key} = {json.dumps(value)}\n" for key, value in fields.items()]
        tables.append("".join(["[[task]]\n", *lines]))
    return "\n".join(tables)
