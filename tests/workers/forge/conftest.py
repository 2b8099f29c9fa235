import pytest

from support.github import serve_github
from support.handoffs import make_calc_project


@pytest.fixture
def repo(tmp_path):
    return make_calc_project(tmp_path)


@pytest.fixture
def github(repo, monkeypatch):
    with serve_github(repo, monkeypatch) as stand_in:
        yield stand_in
