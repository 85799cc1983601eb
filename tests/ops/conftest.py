import pytest

from tests.ops.scripted import serving


@pytest.fixture
def scripted():
    with serving() as server:
        yield server
