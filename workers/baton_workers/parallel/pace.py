"""Data-parallel members keep in step: each schedules for itself, and all run a step whenever any has one."""

import torch

from baton_workers.engine.step import StepPlan, Together
from baton_workers.parallel.groups import Group


class Pace:
    def __init__(self, engines: Group) -> None:
        self._engines = engines

    def __call__(self, plan: StepPlan | None) -> Together | None:
        """None if no member has a step."""
        own = Together.of(plan) if plan else Together(0, False, False, 0, 0)
        tokens, has_spans, is_read, drafts, rows = self._engines.greatest(torch.tensor(own)).tolist()
        return Together(tokens, bool(has_spans), bool(is_read), drafts, rows) if tokens else None
