import pytest

from support.handoffs import make_calc_project
from travis.workers import api


@pytest.fixture
def repo(tmp_path):
    return make_calc_project(tmp_path)


@pytest.fixture
def store():
    return api.open_store()


@pytest.fixture
def orchestrator(store):
    return api.Orchestrator(store)
