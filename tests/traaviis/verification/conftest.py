import os

import pytest

# Read before the tests replace HOME.
RUSTUP_HOME = os.environ.get("RUSTUP_HOME", os.path.expanduser("~/.rustup"))


@pytest.fixture(autouse=True)
def configure_toolchains(cache, monkeypatch):
    """Keep the compiled Go standard library between runs, and let rustup find its toolchains."""
    monkeypatch.setenv("GOCACHE", str(cache.mkdir("go-build")))
    monkeypatch.setenv("GOFLAGS", "-vet=off")
    monkeypatch.setenv("GOPROXY", "off")
    monkeypatch.setenv("RUSTUP_HOME", RUSTUP_HOME)
