"""Fixtures for the provider tests, and helpers that write the user's configuration files."""

import json
from pathlib import Path

import pytest

from support import write_files
from support.provider_apis import restrict_to_loopback
from travis.actors.providers.catalog import registry
from travis.actors.providers.catalog.selection import ModelChoice, select_route
from travis.settings import load_project
from travis.ui.demo import mock_model_server


@pytest.fixture(autouse=True)
def isolated(home, monkeypatch, tmp_path_factory):
    restrict_to_loopback(monkeypatch)
    # All tests share one catalog cache, because each cache miss starts a process.
    (shared := tmp_path_factory.getbasetemp() / "catalogue").mkdir(exist_ok=True)
    (home / ".travis234/agent").mkdir(parents=True)
    (home / ".travis234/agent/cache").symlink_to(shared)
    yield
    registry.registered_providers.clear()


@pytest.fixture
def server():
    with mock_model_server.serve_mock_model() as running:
        yield running


def get_agent_file_path(name):
    return Path.home() / ".travis234/agent" / name


def save_agent_file(name, content):
    text = content if isinstance(content, str | bytes) else json.dumps(content)
    write_files(get_agent_file_path(""), {name: text})


def choose_test_route(warnings=None, directory=None, **choice):
    warn = (lambda text: None) if warnings is None else warnings.append
    return select_route(ModelChoice(**choice), load_project(directory or Path.home()), warn)


def set_variables(monkeypatch, prefix="", **values):
    for name, value in values.items():
        monkeypatch.setenv(prefix + name, str(value))
