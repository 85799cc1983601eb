"""How many pages and tokens a worker can afford, worked out before anything is allocated."""

from collections.abc import Callable
from dataclasses import dataclass

from baton_runtime.errors import StartupError
from baton_runtime.settings import WorkerSettings
from baton_workers.cache.keys import PAGE_TOKENS, pages_for

GIB = 2**30
LOGPROB_ROWS = 256  # rows of logits held at one time for a prompt's log-probabilities


@dataclass(frozen=True)
class Budget:
    """The defaults for one kind of device."""

    prompt_tokens: int  # a prefill worker's step
    mixed_tokens: int  # the step of a worker that also decodes, where a long one delays every stream
    sequences: int
    usable: float  # share of the memory
    overhead: int  # each worker's libraries, graphs and tables
    largest_cache: float


GPU = Budget(8192, 2048, 128, 0.94, 2 * GIB, float("inf"))
CPU = Budget(1024, 256, 32, 0.9, GIB // 4, 2 * GIB)  # a laptop has other uses for its memory


@dataclass(frozen=True)
class Sizes:
    vocabulary: int
    pages: int
    context: int
    tokens: int
    sequences: int


@dataclass(frozen=True)
class Costs:
    """What a model takes on one device, in bytes."""

    vocabulary: int
    max_positions: int
    weights: int
    page: int
    step: Callable[[Sizes], int]


def plan(settings: WorkerSettings, costs: Costs, memory: int, ranks: int, budget: Budget) -> Sizes:
    """`ranks` is how many ranks of this worker share the device. Every role arrives at the same number of pages."""
    context = settings.max_model_len or costs.max_positions
    if context > costs.max_positions:
        raise StartupError(f"--max-model-len {context} is more than the model's {costs.max_positions} positions")
    sequences = settings.max_num_seqs or budget.sequences
    tokens = settings.max_num_batched_tokens or budget.prompt_tokens
    step = costs.step(Sizes(costs.vocabulary, 0, context, tokens, sequences))
    logits = 4 * 4 * costs.vocabulary * max(sequences, LOGPROB_ROWS)  # float32, and the copies that scoring makes
    sharers = ranks * settings.workers_per_device
    needed = sharers * (costs.weights + step + logits + budget.overhead)
    room = int(memory * budget.usable) - needed
    if room < costs.page:
        raise StartupError(
            f"the model does not fit: {sharers} x {costs.weights / GIB:.1f} GiB of weights take {needed / GIB:.1f} GiB"
            f" with their working memory, and the device has {memory / GIB:.1f} GiB;"
            " raise --tensor-parallel-size or lower --max-num-batched-tokens"
        )
    affordable = room // costs.page
    pages = settings.num_pages or int(min(room, budget.largest_cache)) // costs.page
    if pages > affordable:
        raise StartupError(f"--num-pages {pages} does not fit: the memory beside the model holds {affordable} pages")
    if not settings.max_num_batched_tokens and settings.role != "prefill":
        tokens = budget.mixed_tokens
    return Sizes(costs.vocabulary, pages, context, tokens, sequences)


def fit_context(settings: WorkerSettings, sizes: Sizes, pages: int) -> Sizes:
    """Adopt the size of the cache that was joined. One sequence must always fit it, or it could never finish."""
    if settings.max_model_len and pages_for(settings.max_model_len) > pages:
        raise StartupError(
            f"--max-model-len {settings.max_model_len} needs {pages_for(settings.max_model_len)} pages,"
            f" and the cache has {pages}"
        )
    return Sizes(sizes.vocabulary, pages, min(sizes.context, pages * PAGE_TOKENS), sizes.tokens, sizes.sequences)
