import pytest


@pytest.fixture(autouse=True)
def _compile_nothing(any_backend):
    """The layer only builds graphs, so most of its tests need no compiled backend."""
