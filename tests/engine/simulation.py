"""Schedulers over a real ledger, with a model whose every token depends on all that it reads from its pages."""

import copy
import itertools
import zlib
from collections import deque

import numpy as np

from baton_workers.cache import bookkeeping
from baton_workers.cache.ledger import Ledger
from baton_workers.cache.messages import Adoption
from baton_workers.cache.pools import NO_PAGE, Pool, Tail
from baton_workers.cache.store import PageStore
from baton_workers.engine.holds import Holds
from baton_workers.engine.interface import Job
from baton_workers.engine.scheduler import Scheduler
from baton_workers.engine.sequence import Sequence
from baton_workers.engine.step import RowResult

VOCABULARY = 50
ONE_KIND = (Pool("latents", (0,), 1, 64), Pool("keys", (0,), 1, 64))
WITH_TAILS = (
    Pool("rows", (0,), 1, 64),
    Pool("entries", (0,), 1, 32, row_tokens=4),
    Pool("window", (0, 1, 2), 1, 16, kept=Tail(reach=39)),
    Pool("state", (1, 2), 1, 4, kept=Tail(reach=4, step=8)),
)

_numbers = itertools.count()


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
    """Every pool has room for `pages` times 64 tokens, and a page holds its tokens themselves."""

    def __init__(self, pages, pools=ONE_KIND):
        sizes = [pool.pages_for(64 * pages) for pool in pools]
        self.pools, self.ledger = pools, Ledger(PageStore(pools, sizes), lease_seconds=1e9)
        self.memory = [np.full((size, pool.page_tokens), -7, np.int32) for pool, size in zip(pools, sizes, strict=True)]

    @property
    def pages_in_use(self):
        return max(allocator.in_use for allocator in self.ledger.store.allocators)


class Row:
    def __init__(self, device, length):
        self.device, self.length, self.last = device, length, None
        self.tables = [{} for _ in device.pools]

    def has_room(self):
        pools = zip(self.device.pools, self.tables, strict=True)
        return all(self.length // pool.page_tokens in table for pool, table in pools)

    def write(self, token):
        for pool, table, memory in zip(self.device.pools, self.tables, self.device.memory, strict=True):
            place, offset = divmod(self.length, pool.page_tokens)
            if table[place] != NO_PAGE:
                memory[table[place], offset] = token
        self.length += 1

    def read(self):
        """The sequence's tokens, on whose kept part every pool must agree."""
        views = []
        for pool, table, memory in zip(self.device.pools, self.tables, self.device.memory, strict=True):
            places = pool.needed_after(self.length)
            assert all(table[place] != NO_PAGE for place in places)
            kept = memory[[table[place] for place in places]].ravel()
            views.append(kept[: self.length - places.start * pool.page_tokens].tolist())
        assert all(view == views[0][self.length - len(view) :] for view in views)
        return views[0]

    def draw(self):
        self.last = next_token(self.read())
        return self.last


class Worker:
    """A step touches memory as late as it can, when it completes: that is when a page freed too soon shows."""

    def __init__(self, name, device, max_tokens=64, max_sequences=4, width=1):
        self.name, self.device, self.width = name, device, width
        self.scheduler = Scheduler(Holds(self, device.pools), max_tokens, max_sequences, width)
        self.steps, self.plans = deque(), []
        self.rows, self.receivers, self.preemptions = {}, {}, 0

    def call(self, request):
        return bookkeeping.answer(self.device.ledger, self.name, request)

    tell = call

    def lease(self, hold, request_id, digest):
        self.device.ledger.lease(self.name, hold, f"lease {hold}", request_id, digest)
        return f"lease {hold}"

    def submit(self, job, deliver):
        sequence = Sequence(next(_numbers), 0, job)
        self.receivers[sequence.number] = deliver
        held = job.lease and self.device.ledger.adopt(self.name, sequence.number, job.lease, sequence.digest)
        self.scheduler.expect(sequence)
        self.scheduler.add(sequence, Adoption(copy.deepcopy(held.pages), 0.0) if held else None)
        return sequence

    def launch(self):
        if len(self.steps) < 2 and (step := self.scheduler.plan()):
            self.steps.append(step)
            self.plans.append(step.plan)

    def complete(self):
        if self.steps:
            step = self.steps.popleft()
            self.scheduler.masks(step)
            self.scheduler.complete(step, self._compute(step.plan))
        update = self.scheduler.take_update()
        self.preemptions += update.preemptions
        for number, output in update.outputs:
            self.receivers[number](output)
        for failure in update.failures:
            self.receivers[failure.number](failure.error())

    def run(self, steps=200):
        for _ in range(steps):
            self.launch()
            self.complete()

    def _compute(self, plan):
        self.rows.update((new.row, Row(self.device, new.length)) for new in plan.new_rows)
        for row, pages in plan.new_pages:
            for table, memory, run in zip(self.rows[row].tables, self.device.memory, pages, strict=True):
                table.update(zip(run.places, run.pages, strict=True))
                memory[run.scratch] = -7  # which shows if such a page has another use
        results = [RowResult(self._decode(self.rows[row]), [], []) for row in plan.decode_rows]
        for chunk in plan.chunks:
            row = self.rows[chunk.row]
            assert chunk.start == row.length
            row.read()
            for token in chunk.tokens:
                row.write(token)
            results.append(RowResult([row.draw()] if chunk.draws else [], [], []))
        return results

    def _decode(self, row):
        """As a drafter would, a wide row gives a number of tokens that the host cannot foresee."""
        tokens = []
        for _ in range(1 + row.last % self.width):
            if tokens and not row.has_room():
                break
            if row.has_room():
                row.write(row.last)
            tokens.append(row.draw())
        return tokens
