import pytest

from tests.api.scripted import Worker
from tests.text import folders


@pytest.fixture
def worker(tmp_path):
    return Worker(folders.chatml(tmp_path))
