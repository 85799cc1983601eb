"""The page manager: which sequence has which pages, and which one waits or is preempted when pages run short.

An owner is a worker, or another cache that is connected to this one. Every reference to a page belongs to an allocation
of a connected owner, to a lease, which expires, or to a pending load, which ends with its copy. So no page can leak.

When pages are short, the sequence with the lowest priority key gets them and the one with the highest is preempted,
even if the two run in different workers.
"""

import time
from collections import Counter
from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass
from enum import Enum, auto
from math import inf

from baton_workers.cache.messages import ANONYMOUS, AdmitResult, Allocation, AllocationId, LoadStatus, RequestTag
from baton_workers.cache.paging.host_tier import HostTier
from baton_workers.cache.paging.loads import PendingLoad, PendingLoads
from baton_workers.cache.paging.preemption import PreemptionRequests, RefusedSequence, WaitQueue
from baton_workers.cache.paging.store import PageStore, PoolDemand
from baton_workers.cache.pools import PageRun, Pages

SMALL_FRACTION = 1 / 8  # of a pool: the most that a small sequence needs, and that all backfilled ones may use together
DOMINANT_FRACTION = 1 / 4  # A request with more of the allocations than this is preempted to admit a small one.


class AdmitDecision(Enum):
    REFUSE = auto()
    ADMIT = auto()
    BACKFILL = auto()  # Admit it ahead of a more urgent sequence, which does not fit yet.


@dataclass
class Lease:
    """The pages of a finished prefill, which the cache keeps until a decode worker claims them."""

    allocation: Allocation
    origin: AllocationId  # the id that the allocation had in the prefill worker
    request_id: str
    prompt_hash: str  # of the cache salt and the prompt that the pages were computed from
    deadline: float


class PageManager:
    """Each owner picks its own sequence ids. Pages are private to their allocation until they are published.

    `keys` are the block keys of a sequence's leading blocks, and `costs` the number of pages needed in each pool.
    """

    def __init__(self, store: PageStore, lease_seconds: float, clock: Callable[[], float] = time.monotonic) -> None:
        self.store = store
        self.allocations: dict[AllocationId, Allocation] = {}
        self.leases: dict[str, Lease] = {}
        self.leases_expired = 0
        self.preemptions = PreemptionRequests(clock)
        self.loads = PendingLoads(store)
        self.host = HostTier(store, self.loads)
        self._lent: set[AllocationId] = set()  # allocations that other caches are reading, and cannot be preempted
        self._incoming: set[AllocationId] = set()  # copies from other caches that no worker has been given yet
        self._wait_queue = WaitQueue(len(store.pools), clock)
        self._refused: dict[AllocationId, RefusedSequence] = {}
        self._lease_seconds, self._clock = lease_seconds, clock

    def admit(
        self,
        owner: str,
        seq_id: int,
        keys: list[str] | None,
        tokens: int,
        request: RequestTag = ANONYMOUS,
        join_queue: bool = True,
        shared_prefixes: Sequence[int] = (),
    ) -> AdmitResult | None:
        """Allocate the pages of a new sequence of `tokens` tokens, reusing the longest cached prefix of `keys`.

        A windowed pool allocates only the window at the end of the cache hit, and the rest as the sequence grows. It
        caches the windows at the sequence's checkpoints, which `PageStore.window_checkpoints` chooses.

        `keys` is None in a retry, which uses the keys of the refused attempt.
        """
        allocation_id = owner, seq_id
        if keys is None:
            if self._is_refused_again(allocation_id, request, join_queue):
                return None
            keys = self._refused[allocation_id].keys
        window_checkpoints = self.store.window_checkpoints(keys, shared_prefixes)
        hit = keys[: self.store.match_prefix(keys)]
        cached_tokens = len(hit) * self.store.block_tokens
        needed = [pool.needed_after(tokens if pool.window is None else cached_tokens) for pool in self.store.pools]
        demands = self.store.demands(hit, needed)
        allocation = self._try_allocate(allocation_id, keys, demands, request, join_queue)
        if allocation is None:
            return None
        allocation.keys, allocation.window_checkpoints = hit, window_checkpoints
        self.host.load(allocation.pages, demands)
        self.store.mark_checkpoints(hit, [len(hit)])
        is_loading = bool(self.loads.track(allocation_id, allocation.pages))
        pages = [PageRun(run.first, run.pages.copy()) for run in allocation.pages]
        return AdmitResult(pages, cached_tokens, is_loading, window_checkpoints)

    def admit_copy(self, owner: str, seq_id: int, remote: Allocation, join_queue: bool = True) -> PendingLoad | None:
        """Allocate pages for a copy of another cache's allocation.

        Returns the load of the pages that are not cached here already. The caller copies them, and ends the load.
        """
        allocation_id = owner, seq_id
        if allocation_id in self._refused and self._is_refused_again(allocation_id, remote.request, join_queue):
            return None
        demands = self.store.demands(remote.keys, [run.logical_pages for run in remote.pages])
        allocation = self._try_allocate(allocation_id, remote.keys, demands, remote.request, join_queue)
        if allocation is None:
            return None
        self._incoming.add(allocation_id)
        load = self.loads.begin(allocation.pages, demands, include_partial=True)
        self.loads.track(allocation_id, allocation.pages)
        return load

    def prefetch(self, remote: Allocation) -> PendingLoad | None:
        """Like `admit_copy`, for full blocks that no sequence needs yet. They only get pages that nobody waits for."""
        demands = self.store.demands(remote.keys, [run.logical_pages for run in remote.pages])
        needed = self._with_headroom(self.store.costs(demands))
        waited_for = self._wait_queue.costs_ahead("", 0, inf)
        if self.preemptions.any_out_of_pages or not self.store.can_allocate(_add(needed, waited_for)):
            return None
        pages = self.store.acquire(demands)
        load = self.loads.begin(pages, demands, include_partial=False)
        self.store.release(pages)
        return load

    def lend_blocks(self, owner: str, seq_id: int, request_id: str, first_block: int) -> Allocation | None:
        """Pin a request's published blocks from `first_block` on, for another cache to prefetch. None if it has none.

        Leases are searched too, so that the last chunk is copied while the router is still relaying the lease.
        """
        running = [each for key, each in self._preemptible().items() if self.loads.status(key) is LoadStatus.DONE]
        for source in (*running, *self._leased()):
            if source.request.request_id == request_id and len(source.keys) > first_block:
                pages = self.store.share(source.pages, range(first_block, len(source.keys)))
                self._lent.add((owner, seq_id))
                self.allocations[owner, seq_id] = Allocation(pages, source.keys.copy(), source.request)
                return self.allocations[owner, seq_id]
        return None

    def lend_lease(self, owner: str, seq_id: int, lease_id: str, prompt_hash: str) -> Allocation | None:
        """Let another cache claim a lease, in order to copy its pages."""
        if allocation := self.claim_lease(owner, seq_id, lease_id, prompt_hash):
            self._lent.add((owner, seq_id))
        return allocation

    @property
    def expects_freed_pages(self) -> bool:
        """Whether pages may be freed without any other cache's help. `Puller` uses this to detect a deadlock.

        While pages are lent out, backfilled sequences do not count. A steady stream of them would otherwise hide for
        ever that two caches are waiting for each other.
        """
        local = [each for key, each in self.allocations.items() if key not in self._lent] + self._leased()
        if self._lent:
            return any(not allocation.backfilled for allocation in local)
        return bool(local or self.loads.running)

    def grow(self, owner: str, lengths: Sequence[tuple[int, int, int]]) -> list[Pages | None]:
        """Extend sequences as `messages.Grow` describes. Returns the new pages of each, or None if they do not fit."""
        return [self._grow((owner, seq_id), tokens, committed_tokens) for seq_id, tokens, committed_tokens in lengths]

    def publish(self, owner: str, seq_id: int, keys: list[str]) -> None:
        """Add the sequence's next blocks to the prefix cache. They are full, and will not be written again."""
        allocation = self.allocations[owner, seq_id]
        first_block = len(allocation.keys)
        allocation.keys += keys
        self.store.publish(allocation.pages, allocation.keys, first_block, allocation.window_checkpoints)
        self.host.touch(allocation.keys, first_block)

    def trim(self, owner: str, seq_id: int, tokens: int) -> None:
        """Free the pages that have left the sequence's windows, given that `tokens` of its tokens are committed."""
        self.store.trim(self.allocations[owner, seq_id].pages, tokens)

    def release(self, owner: str, seq_id: int) -> None:
        self._wait_queue.leave(owner, seq_id)
        self._refused.pop((owner, seq_id), None)
        if (owner, seq_id) in self.allocations:
            self._free(self._pop((owner, seq_id)))

    def deliver_copy(self, allocation_id: AllocationId, new_id: AllocationId, keys: list[str]) -> None:
        """Give a completed copy to the worker that claimed it. Its blocks were published when the copy began."""
        allocation = self.allocations[new_id] = self._pop(allocation_id)
        allocation.keys = keys
        self.host.touch(keys)

    def drop_owner(self, owner: str) -> None:
        self._wait_queue.drop_owner(owner)
        for other, seq_id in [*self.allocations, *self._refused]:
            if other == owner:
                self.release(owner, seq_id)

    def lease(self, owner: str, seq_id: int, lease_id: str, request_id: str, prompt_hash: str) -> None:
        """Turn an allocation into a lease. Whoever knows its id and `prompt_hash` can claim it."""
        deadline = self._clock() + self._lease_seconds
        self.leases[lease_id] = Lease(self._pop((owner, seq_id)), (owner, seq_id), request_id, prompt_hash, deadline)

    def claim_lease(self, owner: str, seq_id: int, lease_id: str, prompt_hash: str) -> Allocation | None:
        """Turn a lease into an allocation. That works once, and only for the prompt that the lease was made from."""
        if lease_id not in self.leases or self.leases[lease_id].prompt_hash != prompt_hash:
            return None
        allocation = self.allocations[owner, seq_id] = self.leases.pop(lease_id).allocation
        return allocation

    def renew_leases(self, request_ids: Collection[str]) -> None:
        for lease in self.leases.values():
            if lease.request_id in request_ids:
                lease.deadline = self._clock() + self._lease_seconds

    def cancel_lease(self, owner: str, seq_id: int) -> None:
        """End the lease that was made from this sequence, unless it has been claimed."""
        self._end_leases(lambda lease: lease.origin == (owner, seq_id))

    def end_leases(self, request_id: str) -> None:
        self._end_leases(lambda lease: lease.request_id == request_id)

    def expire(self) -> None:
        now = self._clock()
        self.leases_expired += self._end_leases(lambda lease: lease.deadline <= now)
        self._wait_queue.expire()

    def _pop(self, allocation_id: AllocationId) -> Allocation:
        self.preemptions.forget(allocation_id)
        self.loads.forget(allocation_id)
        self._lent.discard(allocation_id)
        self._incoming.discard(allocation_id)
        return self.allocations.pop(allocation_id)

    def _free(self, allocation: Allocation) -> None:
        self.store.release(allocation.pages)
        self.store.mark_checkpoints(allocation.keys, [*allocation.window_checkpoints, len(allocation.keys)])
        self.host.touch(allocation.keys)

    def _end_leases(self, should_end: Callable[[Lease], bool]) -> int:
        ending = [lease_id for lease_id, lease in self.leases.items() if should_end(lease)]
        for lease_id in ending:
            self._free(self.leases.pop(lease_id).allocation)
        return len(ending)

    def _leased(self) -> list[Allocation]:
        return [lease.allocation for lease in self.leases.values()]

    # Admission

    def _try_allocate(
        self,
        allocation_id: AllocationId,
        keys: list[str],
        demands: list[PoolDemand],
        request: RequestTag,
        join_queue: bool,
    ) -> Allocation | None:
        """Allocate all of the pages or none, so that two workers cannot deadlock with half a prompt each."""
        costs = self.store.costs(demands)
        decision = self._decide(allocation_id, costs, request, join_queue)
        if decision is AdmitDecision.REFUSE:
            self._refused[allocation_id] = RefusedSequence(self.store, keys, demands, costs)
            return None
        self._wait_queue.leave(*allocation_id)
        self._refused.pop(allocation_id, None)
        backfilled = decision is AdmitDecision.BACKFILL
        allocation = self.allocations[allocation_id] = Allocation(self.store.acquire(demands), [], request, backfilled)
        return allocation

    def _is_refused_again(self, allocation_id: AllocationId, request: RequestTag, join_queue: bool) -> bool:
        """Check a retry against estimated costs. Retries come in every step, and exact costs look up every block."""
        costs = self._refused[allocation_id].estimate_costs()
        return self._decide(allocation_id, costs, request, join_queue) is AdmitDecision.REFUSE

    def _decide(
        self, allocation_id: AllocationId, costs: list[int], request: RequestTag, join_queue: bool
    ) -> AdmitDecision:
        """Pages are set aside for the sequences ahead in the wait queue, so that long prompts do not starve."""
        if join_queue:
            self._wait_queue.join(*allocation_id, request.priority_key, costs)
        needed = self._with_headroom(costs)
        if not self.store.can_allocate(needed):
            self._preempt_dominant_request(request.request_id, costs)
            return AdmitDecision.REFUSE
        if self.preemptions.any_out_of_pages:
            return AdmitDecision.REFUSE
        ahead = self._wait_queue.costs_ahead(*allocation_id, request.priority_key)
        if self.store.can_allocate(_add(needed, ahead)):
            return AdmitDecision.ADMIT
        return AdmitDecision.BACKFILL if self._may_backfill(request.request_id, costs, ahead) else AdmitDecision.REFUSE

    def _with_headroom(self, costs: list[int]) -> list[int]:
        """Add enough pages for every other sequence to grow by one page, or by one window in a windowed pool."""
        others = len(self.allocations) - len(self._lent) + len(self.leases)
        return _add(costs, [others * (pool.window_pages or 1) for pool in self.store.pools])

    def _may_backfill(self, request_id: str, costs: list[int], ahead: list[int]) -> bool:
        """Whether a sequence may overtake those in the wait queue, which together need the pages `ahead`.

        Only a request that has no pages yet may do so. The backfilled sequences must stay small, and must leave enough
        for the wait queue once all others have finished. Otherwise a stream of short prompts would starve a long one.
        """
        allocations = [*self.allocations.values(), *self._leased()]
        if any(allocation.request.request_id == request_id for allocation in allocations):
            return False
        backfilled = [allocation for allocation in allocations if allocation.backfilled]
        for pool, allocator in enumerate(self.store.allocators):
            used = costs[pool] + sum(len(allocation.pages[pool].pages) for allocation in backfilled)
            headroom = (len(backfilled) + 1) * (self.store.pools[pool].window_pages or 1)
            stays_small = used <= allocator.total * SMALL_FRACTION
            leaves_enough = used + headroom + ahead[pool] <= allocator.total
            if not (stays_small and leaves_enough):
                return False
        return True

    # Preemption

    def _preemptible(self) -> dict[AllocationId, Allocation]:
        """The allocations that belong to a worker, and that it has not been asked to preempt yet."""
        in_transit = self._lent | self._incoming
        return {
            key: each for key, each in self.allocations.items() if key not in in_transit and key not in self.preemptions
        }

    def _least_urgent(self, candidates: Collection[AllocationId]) -> AllocationId:
        return max(candidates, key=lambda key: (self.allocations[key].request.priority_key, key))

    def _preempt_dominant_request(self, request_id: str, costs: list[int]) -> None:
        """Make space for a small new request, if another request has filled the cache with its many choices."""
        pools = zip(costs, self.store.allocators, strict=True)
        is_small = all(cost <= allocator.total * SMALL_FRACTION for cost, allocator in pools)
        if self.preemptions.any_pending or not is_small:
            return
        preemptible = self._preemptible()
        counts = Counter(allocation.request.request_id for allocation in preemptible.values())
        if not counts or request_id in counts:
            return
        [(largest, count)] = counts.most_common(1)
        if count > max(len(self.allocations) * DOMINANT_FRACTION, 1):
            candidates = [key for key, each in preemptible.items() if each.request.request_id == largest]
            self.preemptions.request(self._least_urgent(candidates))

    def _grow(self, allocation_id: AllocationId, tokens: int, committed_tokens: int) -> Pages | None:
        allocation = self.allocations[allocation_id]
        extensions = self.store.extensions(allocation.pages, tokens, committed_tokens, allocation.window_checkpoints)
        while not self.store.can_allocate([extension.cost for extension in extensions]):
            if not self._preempt_least_urgent(allocation_id):
                self.preemptions.mark_out_of_pages(allocation_id)
                return None
        self.preemptions.clear_out_of_pages(allocation_id)
        return self.store.extend(allocation.pages, extensions)

    def _preempt_least_urgent(self, requester: AllocationId) -> bool:
        """Preempt the sequence with the highest priority key, which may be `requester`. True if pages were freed.

        A lease is freed at once, but a running sequence's worker has to be asked. If the victim's pages are still
        loading, the requester waits for the load to end, and no other victim is picked.
        """
        if self.preemptions.any_pending or requester in self.preemptions or self.loads.has_ownerless_load:
            return False
        victim = self._least_urgent([*self._preemptible(), *self._incoming])
        last_lease = max(self.leases.values(), key=lambda lease: lease.allocation.request.priority_key, default=None)
        if last_lease and last_lease.allocation.request.priority_key > self.allocations[victim].request.priority_key:
            self._end_leases(lambda lease: lease is last_lease)
            return True
        if victim not in self._incoming and self.loads.status(victim) is not LoadStatus.PENDING:
            self.preemptions.request(victim)
        return False


def _add(first: Sequence[int], second: Sequence[int]) -> list[int]:
    return [a + b for a, b in zip(first, second, strict=True)]
