"""The engine loop: take commands, plan a step, launch it, and process the previous step's results."""

import time
from collections.abc import Callable
from contextlib import nullcontext

from baton_workers.engine.inbox import Inbox
from baton_workers.engine.interface import DrainState
from baton_workers.engine.messages import Update
from baton_workers.engine.scheduler import Scheduler, Step
from baton_workers.engine.step import DPMetadata, PendingResults, Runner, StepPlan
from baton_workers.engine.time_slicing import TimeSlicer

RETRY_SECONDS = 0.005  # the polling interval while waiting for another worker's pages, or for other DP ranks
HEARTBEAT_SECONDS = 0.25

# Agrees with the other DP ranks on the shape of the next step, and on when to stop.
SyncDPRanks = Callable[[StepPlan | None, DrainState], tuple[DPMetadata | None, DrainState]]


class EngineLoop:
    def __init__(
        self,
        inbox: Inbox,
        scheduler: Scheduler,
        runner: Runner,
        send: Callable[[Update], None],
        sync_dp_ranks: SyncDPRanks | None,
        slicer: TimeSlicer | None,
    ) -> None:
        self._inbox, self._scheduler, self._runner, self._send = inbox, scheduler, runner, send
        self._sync_dp_ranks, self._slicer = sync_dp_ranks, slicer
        self._previous: tuple[Step, PendingResults] | None = None
        self._paused: Step | None = None  # a prefill step that is paused between two layers
        self._idle = False
        self._drain_state = DrainState.SERVING
        self._sent_running, self._sent_at = 0, 0.0

    def run(self) -> None:
        """Returns only under data parallelism. All DP ranks stop after the same step, so no collective hangs."""
        while self._drain_state != DrainState.DRAINED:
            self.step()

    def step(self) -> None:
        """Step N + 1 is launched before step N is read, so that the device never waits for Python.

        Only the sampling of step N + 1 comes afterwards, because its grammar masks depend on the tokens of step N.
        """
        self._inbox.deliver(self._wait_seconds())
        step = self._sync(self._scheduler.plan(self._paused))
        self._idle = not (step or self._paused or self._previous)
        if self._slicer and (step or self._paused):
            self._run_time_sliced(self._slicer, step)
        elif step:
            self._run(step)
        else:
            if self._slicer:
                self._slicer.release_gpus()
            self._complete_previous()

    def heartbeat(self) -> None:
        """Show the front end that the engine is making progress. On a CPU, a single step can take minutes."""
        if time.monotonic() - self._sent_at >= HEARTBEAT_SECONDS:
            self._send_update(Update(running=self._sent_running, drain_state=self._drain_state))

    def _run(self, step: Step) -> None:
        with self._slicer.timing(step.plan) if self._slicer else nullcontext():
            self._runner.launch(step.plan)
            self._complete_previous(next_launched=True)
            self._sample(step)

    def _run_time_sliced(self, slicer: TimeSlicer, step: Step | None) -> None:
        """Run at most one whole step and one time slice of a long prefill step, after any other worker that waits."""
        slicer.acquire_gpus(meanwhile=self._complete_previous)
        prefill = None
        if step and slicer.should_pause(step.plan):
            step, prefill = self._split(step)
        if step:
            self._run(step)
        if prefill:
            prefill.plan.pausable = True
            self._runner.launch(prefill.plan)
            self._paused = prefill
        if self._paused and slicer.run_slice(self._runner.run_layer, self._complete_previous, step is not None):
            self._sample(self._paused)
            self._paused = None

    def _split(self, step: Step) -> tuple[Step | None, Step | None]:
        """Give the decoding sequences a step of their own, so that they need not wait for the prefill's last layer."""
        if not step.plan.shape.num_decodes:
            return None, step
        decodes, prefills = step.split()
        return self._sync(decodes), self._sync(prefills)

    def _sample(self, step: Step) -> None:
        self._previous = step, self._runner.sample(self._scheduler.masks(step))

    def _complete_previous(self, next_launched: bool = False) -> None:
        if self._previous:
            (step, results), self._previous = self._previous, None
            self._scheduler.complete(step, results(), next_launched)
        self._report()

    def _sync(self, step: Step | None) -> Step | None:
        """Agree on the step's shape with the other DP ranks."""
        if self._sync_dp_ranks is None:
            return step
        own_drain_state = self._inbox.drain_state if self._idle else min(self._inbox.drain_state, DrainState.DRAINING)
        dp_metadata, self._drain_state = self._sync_dp_ranks(step.plan if step else None, own_drain_state)
        if dp_metadata:  # If any DP rank has work, an idle one runs an empty step to join the collectives.
            step = step or Step(StepPlan([], [], [], [], max_seq_len=1), [])
            step.plan.dp_metadata = dp_metadata
        return step

    def _wait_seconds(self) -> float:
        if not self._idle:
            return 0
        return RETRY_SECONDS if self._scheduler.has_work or self._sync_dp_ranks else HEARTBEAT_SECONDS

    def _report(self) -> None:
        update = self._scheduler.take_update()
        update.drain_state = self._drain_state
        if update != Update(running=self._sent_running):
            self._send_update(update)
        else:
            self.heartbeat()

    def _send_update(self, update: Update) -> None:
        self._send(update)
        self._sent_running, self._sent_at = update.running, time.monotonic()
