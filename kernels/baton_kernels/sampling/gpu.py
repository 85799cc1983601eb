"""The sampler and the logits processor on a GPU.

The sampler takes two launches and does not sort. In the first, each CTA adds Gumbel noise to a chunk of one row and
finds its argmax. The second has one CTA per row, which takes the best of those and applies the filters by rejection: a
filter that rejects a token also rejects every less likely one, so the best of the more likely tokens is tried next. The
first token to pass is the Gumbel-max of the filtered row.

The logits processor is one elementwise launch over the same chunks.
"""

import torch
import triton
import triton.language as tl
from triton.language.extra import libdevice

from baton_kernels.arithmetic import ceil_div
from baton_kernels.sampling import interface, reference
from baton_kernels.sampling.interface import LogitsProcessorState, SamplingBatch

MIX_A, MIX_B = tl.constexpr(reference.MIX_A), tl.constexpr(reference.MIX_B)
UNIT = tl.constexpr(reference.UNIT)
MIN_TEMPERATURE = tl.constexpr(reference.MIN_TEMPERATURE)
NEG_INF = tl.constexpr(float("-inf"))
MIN_SCALED_LOGIT = tl.constexpr(-32.0)  # Gumbel noise cannot make a token this far below the maximum win
CHUNK = tl.constexpr(2048)
SCAN_BLOCK = tl.constexpr(8192)
IN_PROMPT, IS_STOP = tl.constexpr(interface.IN_PROMPT), tl.constexpr(interface.IS_STOP)
BANNED, MASK_BITS = tl.constexpr(interface.BANNED), tl.constexpr(interface.MASK_BITS)


@triton.jit
def _mix(x: tl.tensor) -> tl.tensor:
    x = (x ^ x >> 16) * MIX_A
    x = (x ^ x >> 13) * MIX_B
    return x ^ x >> 16


@triton.jit
def _gumbel_noise(seed: tl.tensor, position: tl.tensor, tokens: tl.tensor) -> tl.tensor:
    low, high, step = seed.to(tl.uint32), (seed >> 32).to(tl.uint32), position.to(tl.uint32)
    first = _mix(_mix(_mix(step + MIX_A) ^ low) ^ high)
    second = _mix(_mix(first + low) + step)
    bits = _mix(_mix(tokens.to(tl.uint32) ^ first) + second) >> 1
    return -tl.log(-libdevice.log1p(-(bits.to(tl.float32) + 0.5) * UNIT))


@triton.jit(do_not_specialize_on_alignment=["temperatures", "seeds", "positions"])
def _chunk_argmax(
    logits: tl.tensor, temperatures: tl.tensor, seeds: tl.tensor, positions: tl.tensor, noise: tl.tensor,
    maxima: tl.tensor, argmaxes: tl.tensor, stride: tl.tensor, vocabulary: tl.tensor,
) -> None:  # fmt: skip
    row, chunk = tl.program_id(0).to(tl.int64), tl.program_id(1)
    token = chunk * CHUNK + tl.arange(0, CHUNK)
    score = tl.load(logits + row * stride + token, token < vocabulary, NEG_INF)
    max_logit = tl.max(score)
    temperature = tl.load(temperatures + row)
    if (temperature >= MIN_TEMPERATURE) & (max_logit > NEG_INF):
        gumbel = _gumbel_noise(tl.load(seeds + row), tl.load(positions + row), token)
        tl.store(noise + row * vocabulary + token, gumbel, token < vocabulary)
        score = (score - max_logit) * (1 / temperature) + gumbel
    at = row * tl.num_programs(1) + chunk
    tl.store(maxima + at, max_logit)
    tl.store(argmaxes + at, min(chunk * CHUNK + tl.argmax(score, 0), vocabulary - 1))


@triton.jit
def _scaled(row: tl.tuple, token: tl.tensor) -> tl.tensor:
    logits, vocabulary, max_logit, inverse_temperature = row
    return (tl.load(logits + token, token < vocabulary, NEG_INF) - max_logit) * inverse_temperature


@triton.jit
def _kth_largest(row: tl.tuple, k: tl.tensor) -> tl.tensor:
    """Bisect for the k-th largest scaled logit. Each bound snaps to a value in the row, so ties also end the search."""
    low = tl.full([], MIN_SCALED_LOGIT, tl.float32)
    high = tl.zeros([], tl.float32)
    while low < high:
        middle = (low + high) / 2
        middle = tl.where(middle > low, middle, high)
        count = tl.zeros([SCAN_BLOCK], tl.int32)
        over = tl.zeros([SCAN_BLOCK], tl.float32)
        under = tl.full([SCAN_BLOCK], MIN_SCALED_LOGIT, tl.float32)
        for start in range(0, row[1], SCAN_BLOCK):
            x = _scaled(row, start + tl.arange(0, SCAN_BLOCK))
            count += (x >= middle).to(tl.int32)
            over = tl.where(x >= middle, tl.minimum(over, x), over)
            under = tl.where(x < middle, tl.maximum(under, x), under)
        found = tl.sum(count)
        low = tl.where(found >= k, tl.min(over), low)
        high = tl.where(found < k, tl.max(under), tl.where(found == k, low, high))
    return low


@triton.jit
def _filter(
    row: tl.tuple, noise: tl.tensor, candidate: tl.tensor, top_k: tl.tensor, top_p: tl.tensor, min_p: tl.tensor
) -> tl.tensor:
    kth = _kth_largest(row, top_k) if (top_k > 0) & (top_k < row[1]) else tl.full([], NEG_INF, tl.float32)
    floor = tl.maximum(kth, tl.minimum(tl.log(min_p), 0.0))
    value = _scaled(row, candidate)
    rejected = (value < floor) | ((top_p < 1) & (value < 0))
    while rejected:
        total = tl.zeros([SCAN_BLOCK], tl.float32)
        mass_above = tl.zeros([SCAN_BLOCK], tl.float32)
        best = tl.full([SCAN_BLOCK], NEG_INF, tl.float32)
        best_token = tl.zeros([SCAN_BLOCK], tl.int32)
        for start in range(0, row[1], SCAN_BLOCK):
            token = start + tl.arange(0, SCAN_BLOCK)
            x = _scaled(row, token)
            mass = tl.where(x >= kth, tl.exp(x), 0.0)
            total += mass
            mass_above += tl.where(x > value, mass, 0.0)
            score = x + tl.load(noise + token, token < row[1], 0.0)
            better = (x > value) & (x >= floor) & (score > best)
            best, best_token = tl.where(better, score, best), tl.where(better, token, best_token)
        top = tl.max(best)
        rejected = ((value < floor) | (tl.sum(mass_above) >= top_p * tl.sum(total))) & (top > NEG_INF)
        if rejected:
            candidate = tl.min(tl.where(best == top, best_token, row[1]))
            value = _scaled(row, candidate)
            rejected = (top_p < 1) & (value < 0)
    return candidate


@triton.jit(do_not_specialize_on_alignment=["temperatures", "top_ks", "top_ps", "min_ps"])
def _sample(
    logits: tl.tensor, temperatures: tl.tensor, top_ks: tl.tensor, top_ps: tl.tensor, min_ps: tl.tensor,
    noise: tl.tensor, maxima: tl.tensor, argmaxes: tl.tensor, out: tl.tensor, stride: tl.tensor, vocabulary: tl.tensor,
    CHUNKS: tl.constexpr,
) -> None:  # fmt: skip
    index = tl.program_id(0).to(tl.int64)
    logits += index * stride
    noise += index * vocabulary
    chunk = tl.arange(0, triton.next_power_of_2(CHUNKS))
    chunk_maxima = tl.load(maxima + index * CHUNKS + chunk, chunk < CHUNKS, NEG_INF)
    tokens = tl.load(argmaxes + index * CHUNKS + chunk, chunk < CHUNKS, vocabulary - 1)
    max_logit = tl.max(chunk_maxima)
    temperature = tl.load(temperatures + index)
    if (temperature >= MIN_TEMPERATURE) & (max_logit > NEG_INF) & (max_logit < -NEG_INF):
        row = (logits, vocabulary, max_logit, 1 / temperature)
        has_tokens = chunk_maxima > NEG_INF
        score = tl.where(has_tokens, _scaled(row, tokens) + tl.load(noise + tokens, has_tokens, 0.0), NEG_INF)
        token = tl.min(tl.where(score == tl.max(score), tokens, vocabulary - 1))
        token = _filter(row, noise, token, tl.load(top_ks + index), tl.load(top_ps + index), tl.load(min_ps + index))
    else:
        token = tl.min(tl.where(chunk_maxima == max_logit, tokens, vocabulary - 1))
    tl.store(out + index, token)


class TritonSampler:
    name = "triton"

    def __call__(self, logits: torch.Tensor, params: SamplingBatch) -> torch.Tensor:
        rows, vocabulary = logits.shape
        chunks = ceil_div(vocabulary, CHUNK.value)
        temperature, top_k, top_p, min_p, seed, position = (column.contiguous() for column in params)
        out = logits.new_empty(rows, dtype=torch.int32)
        scratch = logits.new_empty(rows, vocabulary), logits.new_empty(rows, chunks), out.new_empty(rows, chunks)
        shape = logits.stride(0), vocabulary
        _chunk_argmax[rows, chunks](logits, temperature, seed, position, *scratch, *shape)
        _sample[(rows,)](logits, temperature, top_k, top_p, min_p, *scratch, out, *shape, chunks, num_warps=16)
        return out


@triton.jit(do_not_specialize_on_alignment=["sequences", "positions"])
def _process_logits(
    logits: tl.tensor, sequences: tl.tensor, positions: tl.tensor, depths: tl.tensor, active: tl.tensor,
    penalties: tl.tensor, min_stop_position: tl.tensor, counts: tl.tensor, pending: tl.tensor, marks: tl.tensor,
    biases: tl.tensor, masks: tl.tensor, out: tl.tensor, stride: int, vocabulary: int, WIDTH: tl.constexpr,
) -> None:  # fmt: skip
    row = tl.program_id(0).to(tl.int64)
    token = tl.program_id(1) * CHUNK + tl.arange(0, CHUNK)
    inside = token < vocabulary
    x = tl.load(logits + row * stride + token, inside, 0.0)
    sequence = tl.load(sequences + row).to(tl.int64)
    if tl.load(active + sequence) != 0:
        repetition = tl.load(penalties + 3 * sequence)
        presence, frequency = tl.load(penalties + 3 * sequence + 1), tl.load(penalties + 3 * sequence + 2)
        count = tl.load(counts + sequence * vocabulary + token, inside, 0)
        depth = tl.load(depths + row)
        for draft in range(1, depth + 1):
            count += (token == tl.load(pending + sequence * WIDTH + draft)).to(tl.int32)
        mark = tl.load(marks + sequence * vocabulary + token, inside, 0)
        seen = (count > 0) | ((mark & IN_PROMPT) != 0)
        x = tl.where(seen, tl.where(x > 0, x / repetition, x * repetition), x)
        bias = tl.load(biases + sequence * vocabulary + token, inside, 0.0)
        bias -= tl.where(count > 0, presence + frequency * count.to(tl.float32), 0.0)
        too_early = tl.load(positions + row) < tl.load(min_stop_position + sequence)
        x += tl.where(too_early & ((mark & IS_STOP) != 0), BANNED, bias)
        mask = masks + (sequence * WIDTH + depth) * tl.cdiv(vocabulary, MASK_BITS)
        word = tl.load(mask + token // MASK_BITS, inside, 0)
        x = tl.where((word >> token % MASK_BITS) & 1 != 0, x, float("-inf"))
    tl.store(out + row * vocabulary + token, x, inside)


def process_logits(
    logits: torch.Tensor, sequences: torch.Tensor, positions: torch.Tensor, depths: torch.Tensor,
    rules: LogitsProcessorState,
) -> torch.Tensor:  # fmt: skip
    rows, vocabulary = logits.shape
    out = logits.new_empty(rows, vocabulary)
    grid = rows, ceil_div(vocabulary, CHUNK.value)
    _process_logits[grid](
        logits, sequences, positions, depths, *rules, out, logits.stride(0), vocabulary, rules.pending.shape[1]
    )
    return out
