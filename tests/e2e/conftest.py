import pytest

from testkit.checkpoints import make_checkpoint


@pytest.fixture(scope="session")
def tiny(tmp_path_factory):
    """The flags of a tiny V3.2. Its cache is unquantized, so that recomputing a token gives the same next one."""
    folder = make_checkpoint("v32", tmp_path_factory.mktemp("v32"))
    return ("--model", folder, "--device", "cpu", "--kv-cache-dtype", "unquantized", "--num-pages", 64)
