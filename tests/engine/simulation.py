"""Schedulers over a real ledger, with a model whose every token depends on all that it reads from its pages."""

import zlib
from collections import deque

import numpy as np

from baton_workers.cache.ledger import Ledger
from baton_workers.engine.interface import Job
from baton_workers.engine.scheduler import Scheduler
from baton_workers.engine.sequence import Sequence
from baton_workers.engine.step import DRAWN, ChunkResult

VOCABULARY = 50


def next_token(context):
    return zlib.crc32(np.asarray(context, np.int32).tobytes()) % VOCABULARY


def expected(job):
    tokens = job.prompt.tolist()
    for _ in range(job.max_tokens):
        tokens.append(next_token(tokens))
        if tokens[-1] in job.stop_tokens:
            break
    return tokens[len(job.prompt) :]


def job(prompt, max_tokens=4, **fields):
    return Job(fields.pop("request_id", "request"), np.asarray(prompt, np.int32), max_tokens, **fields)


class Device:
    def __init__(self, pages):
        self.ledger = Ledger(pages, lease_seconds=1e9)
        self.memory = np.full((pages, 64), -7, np.int32)

    @property
    def pages_in_use(self):
        return self.ledger.allocator.total - self.ledger.allocator.available


class Worker:
    """A step touches memory as late as it can, when it completes: that is when a page freed too soon shows."""

    def __init__(self, name, device, max_tokens=64, max_sequences=4):
        self.name, self.device = name, device
        self.scheduler = Scheduler(self, max_tokens, max_sequences)
        self.steps, self.plans = deque(), []
        self.tables, self.drawn = {}, {}

    def call(self, operation, *arguments):
        ledger = self.device.ledger
        if operation == "revoke":
            return ledger.revoke(*arguments)
        return getattr(ledger, operation)(self.name, *arguments)

    tell = call

    def lease(self, hold, request_id, digest):
        self.tell("lease", hold, f"lease {hold}", request_id, digest)
        return f"lease {hold}"

    def submit(self, job, deliver):
        sequence = Sequence(job, 0, deliver)
        held = job.lease and self.device.ledger.adopt(self.name, sequence.hold, job.lease, sequence.digest)
        self.scheduler.add(sequence, (list(held.pages), 0.0) if held else None)
        return sequence

    def launch(self):
        if len(self.steps) < 2 and (step := self.scheduler.plan()):
            self.steps.append(step)
            self.plans.append(step.plan)

    def complete(self):
        if self.steps:
            step = self.steps.popleft()
            for row, first, pages in step.plan.new_pages:
                self.tables[row] = self.tables.get(row, [])[:first] + pages
            self.scheduler.complete(step, [self._compute(chunk) for chunk in step.plan.chunks])

    def run(self, steps=200):
        for _ in range(steps):
            self.launch()
            self.complete()

    def _compute(self, chunk):
        table, memory = self.tables[chunk.row], self.device.memory
        for position, token in enumerate(chunk.tokens, chunk.start):
            memory[table[position // 64], position % 64] = self.drawn[chunk.row] if token == DRAWN else token
        if not chunk.choose:
            return ChunkResult(None, None, [])
        self.drawn[chunk.row] = next_token(memory[table].ravel()[: chunk.start + len(chunk.tokens)])
        return ChunkResult(self.drawn[chunk.row], None, [])
