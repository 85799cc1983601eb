"""DeepSeek-V4.1 through the whole stack on a GPU: a tiny model against its reference, and a one-rank Flash shard."""

import pytest

from testkit import v41
from testkit.checkpoints import make_checkpoint
from testkit.cluster import Cluster
from testkit.configs import v41_flash_shard
from tests.e2e.completions import MAX_TOKENS, tokens_concurrently
from tests.e2e.test_gpu import EXACT
from tests.e2e.test_gpu_v4 import NGRAM, serve_streams_and_a_long_prompt
from tests.e2e.test_v41 import PROMPTS, assert_greedy

pytestmark = pytest.mark.gpu


@pytest.mark.parametrize("flags", [[], [NGRAM]], ids=["plain", "ngram"])
def test_a_tiny_v41_matches_the_reference(tmp_path, flags):
    folder = make_checkpoint("v41", tmp_path)
    with Cluster() as cluster:
        router = cluster.serve("--model", folder, *EXACT, *flags)
        cold = tokens_concurrently(router, PROMPTS)
        assert_greedy(folder, PROMPTS, cold)
        assert tokens_concurrently(router, PROMPTS) == cold
        assert "CUDA graphs" in router.workers("decode")[0]["backends"]["decode_step"]
        router.wait_idle()


def test_a_checkpoint_in_the_published_formats_is_served_with_its_tables_pinned_in_place(tmp_path):
    plain = make_checkpoint("v41", tmp_path / "plain", hidden_size=256, moe_intermediate_size=256, o_lora_rank=128)
    with Cluster() as cluster:
        router = cluster.serve("--model", v41.quantise(plain, tmp_path / "published"), "--num-pages", 64)
        assert [len(output) for output in tokens_concurrently(router, PROMPTS)] == [MAX_TOKENS] * len(PROMPTS)
        assert router.workers("decode")[0]["backends"]["engram"] == "triton"


def test_a_flash_shard_serves_32_requests_and_then_half_a_million_tokens_within_its_memory_plan(tmp_path):
    serve_streams_and_a_long_prompt(v41_flash_shard(), tmp_path, num_pages=4400)
