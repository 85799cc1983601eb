"""The steps that a rank runs before it serves. They write only to the spare page at the end of each pool."""

import time
from collections.abc import Sequence
from functools import partial

import numpy as np

from baton_kernels.arithmetic import ceil_div
from baton_workers.cache.pools import PageRun, Pool
from baton_workers.capacity.sizing import Capacity
from baton_workers.engine.interface import SamplingParams
from baton_workers.engine.sequence import NO_TOKENS
from baton_workers.engine.step import Chunk, GrammarMasks, NewSequence, StepPlan
from baton_workers.engine.time_slicing import GraphCost
from baton_workers.runner.graphs import Exclusive
from baton_workers.runner.runner import ModelRunner

WARM_UP_TOKENS = (2048, 512, 128, 64, 32, 16, 2, 1)  # step sizes that select different kernels


class WarmUp:
    def __init__(
        self,
        runner: ModelRunner,
        pools: Sequence[Pool],
        spare_pages: Sequence[int],
        capacity: Capacity,
        exclusive: Exclusive,
    ) -> None:
        self._runner, self._pools, self._spare_pages = runner, pools, spare_pages
        self._capacity, self._exclusive = capacity, exclusive

    def compile_kernels(self, graph_tokens: int) -> None:
        """Compile the kernels and let torch's allocator reach its peak, so that no request waits for either.

        Capturing the CUDA graphs compiled the kernels of steps of up to `graph_tokens` tokens, so those need no run.
        """
        max_model_len, budget = self._capacity.max_model_len, self._capacity.max_num_batched_tokens
        run_chunk = partial(self.run_chunk, prompt_logprobs=True)  # Otherwise most tokens would skip the last layer.
        largest = min(budget, max_model_len)
        if largest <= graph_tokens:  # Only a step of several prompts can be too large for a graph.
            prompts = min(ceil_div(budget, largest), self._capacity.max_num_seqs)
            run_chunk(0, min(largest, budget // prompts), prompts)
            return
        # With a small token budget, only a prompt's second chunk is long enough to use masked attention.
        run_chunk(min(largest, max_model_len - largest), largest)
        for count in (largest, *(count for count in WARM_UP_TOKENS if graph_tokens <= count < largest)):
            if count == graph_tokens:
                count += 1  # the smallest step that runs eagerly
            run_chunk(0, count)
            run_chunk(max_model_len - count, count)

    def measure_graphs(self, graph_tokens: int) -> GraphCost:
        def time_chunk(start: int, count: int) -> float:
            return min(self.run_chunk(start, count) for _ in range(2))  # A graph's first replay also uploads it.

        return GraphCost.measure(graph_tokens, self._capacity.max_model_len, time_chunk)

    def run_chunk(self, start: int, count: int, prompts: int = 1, prompt_logprobs: bool = False) -> float:
        """Run `count` tokens of each prompt from position `start`, and return how many seconds the step took."""
        capacity, pages = self._capacity, []
        for pool, spare_page in zip(self._pools, self._spare_pages, strict=True):
            first = pool.needed_after(start).start
            pages.append(PageRun(first, [spare_page] * (pool.pages_for(start + count) - first)))
        sampling, prompt = SamplingParams(top_p=0.9, presence_penalty=1), np.zeros(1, np.int32)
        tokens, plan = np.arange(count, dtype=np.int32) % capacity.vocab_size, StepPlan([], [], [], [], start + count)
        for slot in range(prompts):
            sequence = NewSequence(slot, capacity.max_model_len, prompt, 1, sampling, 1, [], 0, constrained=True)
            plan.new_sequences.append(sequence)
            plan.new_pages.append((slot, pages))
            plan.chunks.append(Chunk(slot, start, tokens, True, 0, tokens[:1] if prompt_logprobs else NO_TOKENS))
        with self._exclusive():
            started = time.perf_counter()
            self._runner.launch(plan)
            self._runner.sample(GrammarMasks({0: [None]}))()
            return time.perf_counter() - started
