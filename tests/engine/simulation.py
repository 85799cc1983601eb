"""Real schedulers and page manager, with a mock model whose tokens depend on all that it reads from its pages."""

import copy
import itertools
import zlib
from collections import deque
from dataclasses import replace

import numpy as np

from baton_workers.cache.messages import ClaimedLease
from baton_workers.cache.paging.manager import PageManager
from baton_workers.cache.paging.store import PageStore
from baton_workers.cache.pools import NO_PAGE, Pool, Window
from baton_workers.cache.service import handle_paging_request
from baton_workers.engine.drafts import DraftController, DrafterTraits
from baton_workers.engine.interface import Job, Logprob, unpack_logprobs
from baton_workers.engine.kv_cache_manager import KVCacheManager
from baton_workers.engine.scheduler import Scheduler
from baton_workers.engine.sequence import sequences_of
from baton_workers.engine.step import SequenceResult

VOCABULARY = 50
STEP_SECONDS = 0.01
PLAIN_POOLS = (Pool("latents", (0,), 1, 64), Pool("keys", (0,), 1, 64))
WINDOWED_POOLS = (
    Pool("rows", (0,), 1, 64),
    Pool("entries", (0,), 1, 32, row_tokens=4),
    Pool("window", (0, 1, 2), 1, 16, window=Window(lookback=39)),
    Pool("state", (1, 2), 1, 4, window=Window(lookback=4, step=8)),
)

_ids = itertools.count()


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
    request_id = fields.pop("request_id", f"request {next(_ids)}")
    return Job(request_id, np.asarray(prompt, np.int32), max_tokens, **fields)


class SimDevice:
    """A KV cache of `pages` times 64 tokens in every pool. A page stores token ids in place of KV."""

    def __init__(self, pages, pools=PLAIN_POOLS, host_pages=0):
        sizes, host_sizes = ([pool.pages_for(64 * count) for pool in pools] for count in (pages, host_pages))
        self.now = 0.0  # Time passes only when a test advances it.
        self.pools, self.manager = pools, PageManager(PageStore(pools, sizes, host_sizes), 1e9, self.clock)
        self.memory = [np.full((size, pool.page_tokens), -7, np.int32) for pool, size in zip(pools, sizes, strict=True)]
        self._host_memory, self.loads = [{} for _ in pools], 0

    def copy(self, succeeds=True):
        """Run all of the host tier's pending saves, and one of its loads."""
        for save in self.manager.host.begin_saves(10**6):
            self._host_memory[save.pool].update(zip(save.targets, self.memory[save.pool][save.sources], strict=True))
            self.manager.host.end_save(save)
        if self.manager.host.loads:
            load, self.loads = self.manager.host.loads.popleft(), self.loads + 1
            for pool, (targets, sources) in enumerate(zip(load.pending.pages, load.sources, strict=True)):
                for target, source in zip(targets.values(), sources, strict=True):
                    self.memory[pool][target] = self._host_memory[pool][source] if succeeds else -7
            self.manager.host.end_load(load, None if succeeds else OSError())

    def clock(self):
        self.now += 1e-9  # No two readings are the same.
        return self.now

    @property
    def pages_in_use(self):
        return max(allocator.in_use for allocator in self.manager.store.allocators)


class SimSlot:
    def __init__(self, device):
        self.device, self.length, self.last = device, None, None
        self.tables = [{} for _ in device.pools]

    def has_page(self):
        pools = zip(self.device.pools, self.tables, strict=True)
        return all(self.length // pool.page_tokens in table for pool, table in pools)

    def write(self, token):
        for pool, table, memory in zip(self.device.pools, self.tables, self.device.memory, strict=True):
            logical, offset = divmod(self.length, pool.page_tokens)
            if table[logical] != NO_PAGE:
                memory[table[logical], offset] = token
        self.length += 1

    def read(self):
        """Read the sequence's tokens back from its pages. Every windowed pool must agree with the last of them."""
        views = []
        for pool, table, memory in zip(self.device.pools, self.tables, self.device.memory, strict=True):
            logical_pages = pool.needed_after(self.length)
            assert all(table[logical] != NO_PAGE for logical in logical_pages)
            stored = memory[[table[logical] for logical in logical_pages]].ravel()
            views.append(stored[: self.length - logical_pages.start * pool.page_tokens].tolist())
        assert all(view == views[0][self.length - len(view) :] for view in views)
        return views[0]

    def sample(self):
        self.last = next_token(self.read())
        return self.last


class AllDrafts(DraftController):
    """Verifies every draft, whether or not that pays."""

    def __init__(self, drafter):
        super().__init__(drafter)
        self.max_drafts = drafter.max_drafts

    def select(self, batch_size, budget):
        drafts = min(self.max_drafts, max(2 * budget // max(batch_size, 1) - 1, 0))
        return drafts + 1, drafts


class SimWorker:
    """A scheduler with a mock runner. A step writes only when it completes, which exposes pages freed too early."""

    def __init__(self, name, device, max_tokens=64, max_sequences=4, query_len=1):
        self.name, self.device = name, device
        self.scheduler = Scheduler(
            KVCacheManager(self, device.pools),
            max_tokens,
            max_sequences,
            AllDrafts(DrafterTraits(query_len - 1)),
            device.clock,
        )
        self.steps, self.plans = deque(), []
        self.slots, self.receivers, self.preemptions = {}, {}, 0
        self.round_trips = 0

    def call(self, request):
        self.round_trips += 1
        return handle_paging_request(self.device.manager, self.name, request)

    def tell(self, request):
        handle_paging_request(self.device.manager, self.name, request)

    def lease(self, seq_id, request_id, prompt_hash):
        self.device.manager.lease(self.name, seq_id, f"lease {seq_id}", request_id, prompt_hash)
        return f"lease {seq_id}"

    def submit(self, job, deliver):
        return self.submit_together([job], deliver)[0]

    def submit_together(self, jobs, deliver):
        seq_ids = [next(_ids) for _ in jobs]
        sequences = sequences_of(seq_ids[0], jobs, self.device.clock())
        for sequence in sequences:
            self.receivers[sequence.seq_id] = deliver
            self.scheduler.register(sequence)
        for sequence in sequences:
            lease = sequence.job.lease
            claimed = lease and self.device.manager.claim_lease(self.name, sequence.seq_id, lease, sequence.prompt_hash)
            self.scheduler.add(
                sequence,
                ClaimedLease(copy.deepcopy(claimed.pages), 0.0, claimed.request.priority_key) if claimed else None,
            )
        return sequences

    def launch(self):
        for seq_id in self.device.manager.preemptions.take_unsent(self.name):
            self.scheduler.preempt(seq_id)
        if len(self.steps) < 2 and (step := self.scheduler.plan()):
            self.steps.append(step)
            self.plans.append(step.plan)

    def complete(self):
        if self.steps:
            step = self.steps.popleft()
            self.scheduler.masks(step)
            self.scheduler.complete(step, self.compute(step.plan))
        self.dispatch(self.scheduler.take_update())

    def dispatch(self, update):
        self.preemptions += update.preemptions
        for seq_id, output in update.outputs:
            self.receivers[seq_id](output)
        for failure in update.failures:
            self.receivers[failure.seq_id](failure.error())

    def run(self, steps=200):
        for _ in range(steps):
            self.launch()
            self.complete()

    def step(self):
        """Like the engine loop, launch a step before reading the results of the previous one."""
        earlier = len(self.steps)
        self.launch()
        if earlier or not self.steps:
            self.complete()

    @property
    def computed(self):
        """For each step, the number of tokens of each decode and each prefill chunk."""
        return [[1] * len(plan.decode_slots) + [len(chunk.tokens) for chunk in plan.chunks] for plan in self.plans]

    def compute(self, plan):
        self.slots.update((new.slot, SimSlot(self.device)) for new in plan.new_sequences)
        for slot, pages in plan.new_pages:
            for table, memory, run in zip(self.slots[slot].tables, self.device.memory, pages, strict=True):
                table.update(zip(run.logical_pages, run.pages, strict=True))
                memory[run.scratch] = -7  # This corrupts a scratch page that is also in use elsewhere.
        results = [
            SequenceResult(self._decode(self.slots[slot], plan.decode_query_len), [], [], [], plan.decode_query_len)
            for slot in plan.decode_slots
        ]
        for chunk in plan.chunks:
            slot = self.slots[chunk.slot]
            assert slot.length in (None, chunk.start)
            slot.length = chunk.start
            slot.read()
            for token in chunk.tokens:
                slot.write(token)
            logprobs = [Logprob(-float(target), []) for target in chunk.targets]
            results.append(SequenceResult([slot.sample()] if chunk.do_sample else [], [], logprobs, []))
        return results

    def _decode(self, slot, query_len):
        """As with speculative decoding, a step yields a number of tokens that the scheduler cannot predict."""
        tokens = []
        for _ in range(1 + slot.last % query_len):
            if tokens and not slot.has_page():
                break
            if slot.has_page():
                slot.write(slot.last)
            tokens.append(slot.sample())
        return tokens


class SimClient:
    """Takes one request through a prefill and a decode worker as the router would, or through one colocated worker."""

    def __init__(self, jobs, first, decode=None):
        self.jobs = [replace(one, request_id=jobs[0].request_id) for one in jobs]
        self.tokens, self.prompt_logprobs = [[] for _ in jobs], [None for _ in jobs]
        self.leases, self.decode, self.aborted = {}, decode, False
        self._packs, self.prompt_logprob_bytes = {}, 0
        self._submit(first, {index: replace(one, hand_off=bool(decode)) for index, one in enumerate(self.jobs)})

    @property
    def done(self):
        return not (self.unfinished or self.leases)

    @property
    def can_hand_off(self):
        return bool(self.leases) and not self.unfinished

    @property
    def is_right(self):
        wanted = zip(self.tokens, map(expected, self.jobs), strict=True)
        return all(tokens == whole[: len(tokens) if self.aborted else None] for tokens, whole in wanted)

    def hand_off(self):
        leases, self.leases = self.leases, {}
        jobs = {
            index: replace(self.jobs[index], generated=tuple(self.tokens[index]), lease=lease, prompt_logprobs=False)
            for index, lease in sorted(leases.items())
        }
        self._submit(self.decode, jobs)

    def abort(self):
        for sequence in self.sequences:
            self.worker.scheduler.abort(sequence.seq_id)
        self.worker.scheduler.end_leases(self.jobs[0].request_id)
        self.leases, self.unfinished, self.aborted = {}, set(), True

    def suspend(self):
        self.worker.scheduler.suspend(self.sequences[0].seq_id)

    def resume(self):
        self.worker.scheduler.resume(self.sequences[0].seq_id)

    def _submit(self, worker, jobs):
        self.worker, self._indices, self.unfinished = worker, list(jobs), set(jobs)
        self.sequences = worker.submit_together(list(jobs.values()), self._receive)

    def _receive(self, output):
        index = self._indices[output.choice]
        if self.aborted:
            return
        if output.token is not None:
            self.tokens[index].append(output.token)
        if output.prompt_logprobs is not None:
            packs = self._packs.setdefault(self.jobs[index].prompt.tobytes(), output.prompt_logprobs)
            self.prompt_logprobs[index] = [-logprob.value for logprob in unpack_logprobs(packs)]
            self.prompt_logprob_bytes += sum(map(len, output.prompt_logprobs))
        if output.finish == "hand_off":
            self.leases[index] = output.lease
        if output.finish:
            self.unfinished.remove(index)
