"""The GPU path compiles for each GPU architecture, from loading the model to sampling. No GPU is needed."""

import json
import subprocess
import sys

import pytest

from testkit.configs import DSPARK_FLASH, v4_flash_shard, v41_flash_shard
from testkit.shard import v32_shard

pytest.importorskip("triton")

PROGRAM = """
import json, sys
from baton_runtime.settings.commands import WorkerSettings
from baton_workers.models.families import family_of
from testkit import fake_gpu

architecture, config, flags = json.loads(sys.argv[1])
settings = WorkerSettings(cluster_secret="x", **flags)
with fake_gpu.pretend(fake_gpu.GPUS[architecture]) as compiled:
    family = family_of(config, settings.drafter, settings.index_topk)
    backends = fake_gpu.run_steps(family, settings, graphs=bool(settings.drafter))
print(json.dumps([backends.get("decode") or backends["compressed"], sorted(compiled)]))
"""
V32 = v32_shard(layers=2) | {"n_routed_experts": 32, "num_nextn_predict_layers": 1}
V41 = v41_flash_shard(
    num_hidden_layers=5,
    compress_ratios=[0, 2, 1, 1, 1],
    kv_source_layer_ids=[1, 2],
    index_source_layer_ids=[1, 2, 3],
    candidate_source_layer_id=2,
)
V4 = v4_flash_shard(layers=4) | {"n_routed_experts": 32}
DRAFTER = DSPARK_FLASH | {"dspark_noise_token_id": 9, "dspark_target_layer_ids": [1, 2, 3]}
DRAFTER_41 = DRAFTER | {"dspark_n_routed_experts": 16, "dspark_num_experts_per_tok": 3}
DEFAULT_MODEL = {
    "model_type": "llama",
    "vocab_size": 49152,
    "hidden_size": 576,
    "intermediate_size": 1536,
    "num_hidden_layers": 1,
    "num_attention_heads": 9,
    "num_key_value_heads": 3,
    "max_position_embeddings": 8192,
}
MTP, NGRAM = ({"speculative_config": {"method": method, "num_speculative_tokens": 3}} for method in ("mtp", "ngram"))
DSPARK = {"speculative_config": {"method": "dspark"}}
CASES = {
    "sm_80 default": (DEFAULT_MODEL, NGRAM),
    "sm_80 v32": (V32 | {"quantization_config": None}, {}),
    "sm_89 default with --index-topk": (DEFAULT_MODEL, {"index_topk": 2048}),
    "sm_89 v32": (V32, {}),
    "sm_90 default": (DEFAULT_MODEL, {}),
    "sm_90 default with fp8-plain": (DEFAULT_MODEL, {"kv_cache_dtype": "fp8-plain"}),
    "sm_90 v32": (V32, MTP),
    "sm_90 v4": (V4 | DRAFTER, DSPARK),
    "sm_90 v41": (V41 | DRAFTER_41, DSPARK),
    "sm_90 v32 with --deterministic": (V32, {"deterministic": True}),
    "sm_90 v4 with --deterministic": (V4, {"deterministic": True}),
    "sm_100 v32": (V32, {}),
}


@pytest.mark.slow
@pytest.mark.parametrize("name", CASES)
def test_every_kernel_of_a_step_compiles_and_fits_the_shared_memory(name):
    architecture = name.split()[0]
    ran = subprocess.run(
        [sys.executable, "-c", PROGRAM, json.dumps([architecture, *CASES[name]])], capture_output=True, text=True
    )
    assert ran.returncode == 0, ran.stderr[-3000:]
    decode_backend, kernels = json.loads(ran.stdout.splitlines()[-1])
    assert decode_backend.startswith("baton")
    assert "_sample" in kernels
    assert ("select_slots" in kernels) == ("default" not in name or "--index-topk" in name)
    assert ("_attend_masked" in kernels) == (name == "sm_90 v32")
    assert ({"_gather", "_score_candidates", "read_shifted", "write_entries"} <= {*kernels}) == ("v41" in name)
