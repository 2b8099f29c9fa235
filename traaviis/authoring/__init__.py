"""Create environments from templates, repositories and SWE-bench rows."""
