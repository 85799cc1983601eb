"""Data-parallel members keep in step: each schedules for itself, and all run a step whenever any has one."""

import torch

from baton_workers.engine.interface import Stage
from baton_workers.engine.step import StepPlan, Together
from baton_workers.parallel.groups import Group


class Pace:
    def __init__(self, engines: Group) -> None:
        self._engines = engines

    def __call__(self, plan: StepPlan | None, stage: Stage) -> tuple[Together | None, Stage]:
        """The step, which is None if no member has one, and the stage of all the members."""
        own = Together.of(plan) if plan else Together(0, False, False, 0, 0)
        offered = torch.tensor([*own, stage != Stage.SERVING, stage != Stage.DRAINED])
        tokens, has_spans, is_read, drafts, rows, any_stops, any_works = self._engines.greatest(offered).tolist()
        together = Together(tokens, bool(has_spans), bool(is_read), drafts, rows) if tokens else None
        if not any_works:
            return together, Stage.DRAINED
        return together, Stage.DRAINING if any_stops else Stage.SERVING
