"""Time slicing: a long prefill step pauses between layers, so that decode steps run on schedule.

The decode steps are this worker's own, or those of another worker on the same GPUs. A time slice of prefill and one
decode step together take the target ITL.
"""

import math
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import NamedTuple, Protocol

from baton_workers.cache.gpu_lock import GpuLock, MaxOverRanks
from baton_workers.engine.drafts import StepTime
from baton_workers.engine.step import StepPlan

# The default target ITL is this many decode steps, which leaves prefill three quarters of the time on any model.
DEFAULT_ITL_STEPS = 4
MIN_DEFAULT_ITL_SECONDS = 0.035  # Shorter slices would cost throughput, since each handover idles the GPUs briefly.
MAX_UNPAUSED_TOKENS = 128  # A step with so few prefill tokens takes little longer than a decode step.
MAX_UNTIMED_STEPS = 15  # Timing a decode step takes two CUDA events, so few are timed while no prefill runs.


class Timer(Protocol):
    """Times the device work that is launched between its creation and `stop`."""

    def stop(self) -> None: ...

    def seconds(self) -> float:
        """Waits for that work."""


class GraphCost(NamedTuple):
    """Predicts how long a step's prefill takes in a CUDA graph. A short one shares its step with the decodes."""

    max_tokens: int = 0  # A larger step is not predicted, and always pauses.
    step_seconds: float = 0
    token_seconds: float = 0
    context_seconds: float = 0  # for each token of the step and each token before its chunk

    @classmethod
    def measure(cls, max_tokens: int, max_model_len: int, time_chunk: Callable[[int, int], float]) -> "GraphCost":
        """Fit the costs to three steps. `time_chunk(start, count)` runs one, and returns its seconds."""
        many = min(max_tokens, max_model_len)
        if many <= MAX_UNPAUSED_TOKENS:
            return cls(max_tokens)
        few, context = MAX_UNPAUSED_TOKENS, max_model_len - many
        small, large, late = time_chunk(0, few), time_chunk(0, many), time_chunk(context, many)
        token_seconds = max(large - small, 0) / (many - few)
        context_seconds = max(late - large, 0) / (many * context) if context else 0
        return cls(max_tokens, max(small - few * token_seconds, 0), token_seconds, context_seconds)

    def seconds(self, plan: StepPlan) -> float:
        """Infinite if the step is above `max_tokens`, and zero if it is too small to pause."""
        if plan.shape.tokens > self.max_tokens:
            return math.inf
        chunks = [(len(chunk.tokens), chunk.start) for chunk in plan.chunks if len(chunk.tokens) > 1]
        if sum(count for count, _ in chunks) <= MAX_UNPAUSED_TOKENS:
            return 0
        return self.step_seconds + sum(n * (self.token_seconds + start * self.context_seconds) for n, start in chunks)


def slice_seconds(target_itl_ms: float | None, decode_seconds: float = 0) -> float:
    """How long prefill may run between two decode steps that each take `decode_seconds`."""
    default_itl = max(DEFAULT_ITL_STEPS * decode_seconds, MIN_DEFAULT_ITL_SECONDS)
    return max((target_itl_ms / 1000 if target_itl_ms else default_itl) - decode_seconds, 0)


class TimeSlicer:
    """Decides which steps pause, and after which layers. All DP ranks make the same calls, and decide alike."""

    def __init__(
        self,
        target_itl_ms: float | None,
        graph_cost: GraphCost,
        lock: GpuLock | None,
        max_over_ranks: MaxOverRanks,
        start_timer: Callable[[], Timer],
    ) -> None:
        """`lock` is None for a worker that has its GPUs to itself."""
        self._target_itl_ms, self._graph_cost, self._lock = target_itl_ms, graph_cost, lock
        self._max_over_ranks, self._start_timer = max_over_ranks, start_timer
        self._allowed_seconds: float | None = None  # the time slice that waiting workers allow, if there are any
        self._decode_time = StepTime()
        self._layer_seconds = 0.0  # of the latest layer that has been timed
        self._used_seconds = 0.0  # the duration of the latest time slice, or 0 once a whole step has run
        self._untimed_steps = 0
        # Each timer is read only once later work has been launched, so that the device stays busy.
        self._decode_timer: Timer | None = None
        self._layer_timer: Timer | None = None

    def acquire_gpus(self, meanwhile: Callable[[], None]) -> None:
        """Call this before each step or time slice. Waiting workers go first, and `meanwhile` runs while they do."""
        if self._lock:
            self._allowed_seconds = self._lock.acquire(self._own_slice_seconds(), meanwhile)

    def release_gpus(self) -> None:
        if self._lock:
            self._lock.release()

    def should_pause(self, plan: StepPlan) -> bool:
        shape = plan.shape
        if not shape.has_multi_token_chunks or not (self._lock or shape.num_decodes):
            return False
        available = math.inf if self._allowed_seconds is None else self._allowed_seconds
        if shape.num_decodes:
            available = min(available, max(self._own_slice_seconds() - self._used_seconds, 0))
        # A large step always pauses, because an idle worker may want the GPUs before it ends.
        seconds = self._graph_cost.seconds(plan)
        return any(self._max_over_ranks(seconds == math.inf or seconds > available))

    @contextmanager
    def timing(self, plan: StepPlan) -> Iterator[None]:
        """Wrap the launch and the sampling of a step that does not pause, to learn how long a decode step takes."""
        shape = plan.shape
        is_slicing = self._used_seconds > 0 or self._allowed_seconds is not None
        is_due = is_slicing or not self._decode_time.seconds or self._untimed_steps >= MAX_UNTIMED_STEPS
        timer = self._start_timer() if is_due and shape.num_decodes and not shape.has_multi_token_chunks else None
        self._untimed_steps = 0 if timer else self._untimed_steps + 1
        yield
        if timer:
            timer.stop()
        if self._decode_timer:
            self._decode_time.add(self._decode_timer.seconds())
        self._decode_timer, self._used_seconds = timer, 0

    def run_slice(self, run_layer: Callable[[], bool], meanwhile: Callable[[], None], is_decoding: bool) -> bool:
        """Run at least one layer of the paused step, and as many as fit a time slice. Returns whether it is finished.

        The host stays one layer ahead of the device, which keeps the device busy and the decision to stop up to date.
        `meanwhile` runs during the first layer. `is_decoding` tells whether this worker has decode steps to run.
        """
        budget = own = self._own_slice_seconds()
        if self._allowed_seconds is not None:
            budget = min(self._allowed_seconds, own) if is_decoding else self._allowed_seconds
        finished = self._launch_layer(run_layer, meanwhile)
        used = 0.0  # the seconds of this slice so far, without the layer in flight
        while not finished and not any(self._max_over_ranks(used + 2 * self._layer_seconds >= budget)):
            finished = self._launch_layer(run_layer)
            used += self._layer_seconds
        self._used_seconds = used + self._layer_seconds
        return finished

    def _launch_layer(self, run_layer: Callable[[], bool], meanwhile: Callable[[], None] = lambda: None) -> bool:
        """Launch a layer, and wait for the one before it to learn its time.

        The last layer is neither timed nor followed by a wait. It may only write its KV cache, which is too brief to
        keep the device busy while the next step is planned.
        """
        timer = self._start_timer()
        finished = run_layer()
        timer.stop()
        meanwhile()
        if not finished:
            if self._layer_timer:
                self._layer_seconds = self._layer_timer.seconds()
            self._layer_timer = timer
        return finished

    def _own_slice_seconds(self) -> float:
        return slice_seconds(self._target_itl_ms, self._decode_time.seconds)
