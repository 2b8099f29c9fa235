import pytest

from support.registries import serve_registry


@pytest.fixture
def registry():
    with serve_registry() as server:
        yield server
