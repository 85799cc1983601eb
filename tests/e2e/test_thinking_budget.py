"""A thinking budget, drafts and a grammar together, through a prefill and a decode worker."""

import pytest

from testkit.checkpoints import greedy, make_checkpoint
from testkit.cluster import Cluster
from tests.e2e.test_gpu_v4 import NGRAM

TEMPLATE = "{# </think> #}{{ messages[-1].content }}<think>"
EXACT = ("--dtype", "float32", "--kv-cache-dtype", "unquantized", "--num-pages", 64, "--max-num-seqs", 4)
ON_A_GPU = [pytest.param("cuda", eager, marks=pytest.mark.gpu) for eager in (False, True)]


@pytest.mark.parametrize(("device", "eager"), [("cpu", False), *ON_A_GPU])
def test_the_reasoning_is_the_models_own_until_the_budget_and_the_grammar_follows(tmp_path, device, eager):
    folder = make_checkpoint("v32", tmp_path)
    (folder / "chat_template.jinja").write_text(TEMPLATE)
    with Cluster() as cluster:
        router = cluster.serve("--model", folder, "--device", device, *EXACT, NGRAM, *["--enforce-eager"] * eager)
        (decode,) = router.workers("decode")
        assert ("CUDA graphs" in decode["backends"].get("decode_step", "")) == (device == "cuda" and not eager)
        for budget in 0, 1, 6:
            response = router.post(
                "/v1/chat/completions",
                messages=[{"role": "user", "content": "yes </think>yes no </think>no"}],  # for the drafter to copy
                temperature=0,
                thinking_token_budget=budget,
                structured_outputs={"choice": ["yes", "no"]},
                return_token_ids=True,
            ).raise_for_status()
            (choice,), prompt = response.json()["choices"], response.json()["prompt_token_ids"]
            assert choice["token_ids"][:budget] == greedy(folder, prompt, 6)[:budget]
            rest = router.post("/detokenize", tokens=choice["token_ids"][budget:]).json()["prompt"]
            assert rest.startswith(f"</think>{choice['message']['content']}")
            assert choice["message"]["content"] in ("yes", "no")
        assert router.wait_idle()["caches"][0]["leases_refused"] == 0
