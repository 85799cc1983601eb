"""The scheduler's output and the runner's results. They are plain data, so that they can be sent to other ranks."""

from collections.abc import Callable
from typing import NamedTuple, Protocol

import numpy as np
from msgspec import Struct

from baton_workers.cache.pools import Pages
from baton_workers.engine.interface import Logprob, SamplingParams


class NewSequence(Struct, array_like=True):
    """A sequence that has just been given a slot. The runner then tracks its length, last token and penalty counts."""

    slot: int
    max_computed_tokens: int  # No KV is computed for this position or any later one.
    tokens: np.ndarray  # the prompt, which is the first `num_prompt_tokens`, and the output so far
    num_prompt_tokens: int
    sampling: SamplingParams
    logprobs: int | None  # how many top logprobs to report
    stop_tokens: list[int]  # They cannot be sampled before `min_stop_position`, which enforces `min_tokens`.
    min_stop_position: int
    constrained: bool  # It has a grammar, so it gets a mask whenever it samples.


class Chunk(Struct, array_like=True):
    """A prefill chunk: consecutive tokens of a prompt, or of earlier output after a handoff or a preemption."""

    slot: int
    start: int  # the position of the first token
    tokens: np.ndarray
    do_sample: bool  # Whether a token is sampled after it, which is so for the sequence's last chunk.
    next_token: int  # the first token of the next chunk, which the MTP drafter needs, or 0 for the last chunk
    targets: np.ndarray  # for prompt logprobs: the prompt token that follows each of `tokens`, where there is one
    # If given, tokens need only compute what the KV in these ranges of positions, and after the last, depends on.
    needed_windows: tuple[tuple[int, int], ...] = ()


class DPMetadata(NamedTuple):
    """The shape of a step, on which all DP ranks must agree. Each field is the maximum over the ranks."""

    tokens: int
    has_multi_token_chunks: bool  # Some chunk has more than one token.
    needs_hidden_states: bool  # Some sequence samples, or needs prompt logprobs.
    num_drafts: int
    num_decodes: int
    skips_layers: bool = False  # Some chunk has `needed_windows`.

    @classmethod
    def of(cls, plan: "StepPlan") -> "DPMetadata":
        num_decodes, chunks = len(plan.decode_slots), plan.chunks
        return cls(
            tokens=num_decodes * plan.decode_query_len + sum(len(chunk.tokens) for chunk in chunks),
            has_multi_token_chunks=any(len(chunk.tokens) > 1 for chunk in chunks),
            needs_hidden_states=bool(num_decodes) or any(chunk.do_sample or len(chunk.targets) for chunk in chunks),
            num_drafts=plan.num_drafts if num_decodes else 0,
            num_decodes=num_decodes,
            skips_layers=any(chunk.needed_windows for chunk in chunks),
        )


class StepPlan(Struct, tag=True, array_like=True):
    new_sequences: list[NewSequence]
    new_pages: list[tuple[int, Pages]]  # each with its slot
    decode_slots: list[int]  # Each continues from its last sampled token, which may still be only on the device.
    chunks: list[Chunk]  # Chunks of one token come first.
    max_seq_len: int  # the length of the longest sequence after this step
    decode_query_len: int = 1  # the tokens that each decoding sequence computes: its last token and its drafts
    num_drafts: int = 0  # how many new drafts to make for each sequence. The n-gram drafter and DSpark may make more.
    dp_metadata: DPMetadata | None = None  # Set under data parallelism, where a rank's step may be empty.
    pausable: bool = False  # It runs a layer at a time, and steps of other sequences may run between its layers.

    @property
    def shape(self) -> DPMetadata:
        """The step's shape over all DP ranks, or this plan's own without data parallelism."""
        return self.dp_metadata or DPMetadata.of(self)


class GrammarMasks(Struct, tag=True, array_like=True):
    """The token masks of each sequence that has a grammar, as `Constraint.token_bitmasks` returns them."""

    by_slot: dict[int, list[np.ndarray | None]]


class SequenceResult(NamedTuple):
    tokens: list[int]  # those sampled: 1 to `query_len` for a decode, 1 for a last chunk, and none for other chunks
    logprobs: list[Logprob]  # one for each sampled token, if the job asked for them
    target_logprobs: list[Logprob]  # one for each of the chunk's `targets`
    drafts: list[int]  # the draft tokens for the next step
    query_len: int = 1  # for a decode, the tokens that it computed. It may differ from the plan's if drafts are ranked.


PendingResults = Callable[[], list[SequenceResult]]  # Waits for the step. Decodes come first, and then chunks.


class Runner(Protocol):
    """Each `launch` is followed by one `sample`. Masks can be computed between the two, while the model runs.

    Launching a pausable step runs nothing. Its `sample` follows the `run_layer` that finishes it, and before that call
    other steps may be launched and sampled. Only one step is paused at a time.
    """

    def launch(self, plan: StepPlan) -> None: ...

    def run_layer(self) -> bool:
        """Launch the next layer of the pausable step. Returns whether that finishes its forward pass."""

    def synchronize(self) -> None:
        """Wait until every tensor-parallel rank has finished the work that has been launched."""

    def sample(self, masks: GrammarMasks) -> PendingResults: ...
