"""The sample project and mock model server of `travis234 demo`."""
