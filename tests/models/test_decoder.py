"""Running the decoder in ranges of layers, the hidden states between layers, and writing only the KV cache."""

import pytest
import torch

from testkit.checkpoints import TOP_K, reference_model
from tests.models.harness import Harness, random_tokens

TOKENS = random_tokens(3 * TOP_K + 140)


@pytest.mark.parametrize("kind", ["llama", "glm52", "v4"])
@torch.inference_mode()
def test_a_pass_that_pauses_after_each_layer_for_another_step_gives_the_same_bits(checkpoint, kind):
    """In GLM-5.2 some layers reuse an earlier layer's selection, which must survive the other step."""
    harness = Harness(checkpoint(kind))
    expected = harness.hidden(prefill=[(0, TOKENS)])
    harness.reset()
    harness.hidden(prefill=[(1, random_tokens(2 * TOP_K, seed=1))])
    paused = harness.model.begin(*harness.schedule(prefill=[(0, TOKENS)]), harness.cache)
    for stop in range(1, harness.model.num_layers + 1):
        paused.run_until(stop)
        assert paused.next_layer == stop
        harness.hidden(decode=[(1, stop)])
    assert torch.equal(paused.finish(), expected)


@pytest.mark.parametrize("kind", ["v32", "v4"])
@torch.inference_mode()
def test_hidden_states_equal_those_of_transformers(checkpoint, kind):
    reference, outputs = reference_model(str(checkpoint(kind))), []
    hooks = [layer.register_forward_hook(lambda *call: outputs.append(call[2][0])) for layer in reference.model.layers]
    reference(torch.tensor([TOKENS]), use_cache=False)
    for hook in hooks:
        hook.remove()

    harness = Harness(checkpoint(kind))
    layers = {1, harness.model.num_layers}
    forward = harness.model.begin(*harness.schedule(prefill=[(0, TOKENS)]), harness.cache, hidden_layers=layers)
    forward.finish()
    assert set(forward.hidden_states) == layers
    for layer, hidden in forward.hidden_states.items():
        expected = outputs[layer - 1].mean(1) if kind == "v4" else outputs[layer - 1]
        torch.testing.assert_close(hidden, expected, atol=1e-4, rtol=1e-4)


@pytest.mark.parametrize(("kind", "layers"), [("llama", 2), ("v32", 2), ("v4", 2), ("v4", 3)])
@torch.inference_mode()
def test_finish_kv_leaves_the_same_cache_as_a_whole_forward_pass(checkpoint, kind, layers):
    """V4's last layer has each of the two compression ratios."""
    whole, kv_only = (Harness(checkpoint(kind, num_hidden_layers=layers), "fp8") for _ in range(2))
    whole.hidden(prefill=[(0, TOKENS)])
    kv_only.model.begin(*kv_only.schedule(prefill=[(0, TOKENS)]), kv_only.cache).finish_kv()
    assert all(map(torch.equal, kv_only.memory, whole.memory))


@pytest.mark.parametrize(("kind", "layers"), [("llama", 2), ("v32", 2), ("v4", 2), ("v4", 3)])
@torch.inference_mode()
def test_finishing_a_few_rows_gives_their_bits_and_the_same_cache(checkpoint, kind, layers):
    whole, few = (Harness(checkpoint(kind, num_hidden_layers=layers), "fp8") for _ in range(2))
    prompts, rows = [(0, TOKENS[:128]), (1, TOKENS[3:40])], torch.tensor([127, 164, -1], dtype=torch.int32)
    expected = whole.hidden(prefill=prompts)[rows[:2]]
    assert torch.equal(few.model.begin(*few.schedule(prefill=prompts), few.cache).finish_rows(rows)[:2], expected)
    assert all(map(torch.equal, few.memory, whole.memory))


@torch.inference_mode()
def test_finishing_a_fork_leaves_the_pass_as_it_was(checkpoint):
    harness, expected = Harness(checkpoint("v4")), Harness(checkpoint("v4")).hidden(prefill=[(0, TOKENS)])
    forward = harness.model.begin(*harness.schedule(prefill=[(0, TOKENS)]), harness.cache)
    forward.run_until(harness.model.num_layers - 1)
    assert torch.equal(forward.fork().finish_rows(torch.tensor([7], dtype=torch.int32)), expected[7:8])
    assert torch.equal(forward.finish(), expected)
