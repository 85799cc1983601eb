import numpy as np
import pytest
from hypothesis import settings
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, invariant, precondition, rule

from baton_workers.cache.keys import Blocks, digest
from baton_workers.cache.ledger import Ledger
from baton_workers.cache.line import TURN_SECONDS
from baton_workers.cache.messages import Standing
from baton_workers.cache.pools import Pool, Tail
from baton_workers.cache.store import PageStore
from baton_workers.cache.ticket import Ticket

PAGES, LEASE_SECONDS = 12, 10
POOL = Pool("rows", layers=(0,), row_bytes=1, page_rows=1)
owners = st.sampled_from("abc")


class Clock:
    now = 0.0

    def __call__(self):
        return self.now


def ledger_of(pages, *clock):
    return Ledger(PageStore([POOL], [pages]), LEASE_SECONDS, *clock)


def by_place(pages):
    return [dict(zip(run.places, run.pages, strict=True)) for run in pages]


def keys_of(text):
    """A prompt is a string with one letter a page, and a page's key is the prefix that it ends."""
    return [text[: end + 1] for end in range(len(text))]


class LedgerMachine(RuleBasedStateMachine):
    """Workers write what each page should hold, and no rule may ever change what a holder reads."""

    pools = (POOL, Pool("window", (0,), 1, 1, kept=Tail(reach=2)), Pool("state", (0,), 1, 1, kept=Tail(step=2)))

    def __init__(self):
        super().__init__()
        self.clock = Clock()
        self.ledger = Ledger(PageStore(self.pools, [PAGES, 4 * PAGES, 4 * PAGES]), LEASE_SECONDS, self.clock)
        self.memory = [{} for _ in self.pools]
        self.holds = {}  # (owner, hold) -> (text, each pool's pages by their places, published)
        self.leases = {}  # name -> (text, pages, published, request, deadline)
        self.spent = ["never issued"]
        self.numbers = iter(range(10**6))

    def pick(self, data):
        return data.draw(st.sampled_from(sorted(self.holds)))

    def pick_lease(self, data):
        return list(self.leases)[data.draw(st.integers(0, len(self.leases) - 1))]

    def spend(self, over):
        for name in [name for name, lease in self.leases.items() if over(lease)]:
            del self.leases[name]
            self.spent.append(name)

    def write(self, name, text):
        """Compute the rest of `text`, as a step would, if there are pages for it."""
        done, pages, published = self.holds[name]
        for added in filter(None, self.ledger.grow(name[0], [(name[1], len(text), 0)])):
            for memory, known, new in zip(self.memory, pages, by_place(added), strict=True):
                known.update(new)
                memory.update((known[place], text[: place + 1]) for place in range(len(done), len(text)))
            self.holds[name] = (text, pages, published)

    @rule(owner=owners, text=st.text("xy", min_size=1, max_size=5))
    def admit(self, owner, text):
        hold = next(self.numbers)
        if admission := self.ledger.admit(owner, hold, keys_of(text)[:-1], len(text)):
            cached = admission.cached_tokens
            self.holds[owner, hold] = (text[:cached], by_place(admission.pages), cached)
            self.write((owner, hold), text)
            if self.holds[owner, hold][0] != text:  # preempted
                self.ledger.release(owner, hold)
                del self.holds[owner, hold]

    @precondition(lambda self: self.holds)
    @rule(data=st.data(), letter=st.sampled_from("xy"))
    def grow(self, data, letter):
        name = self.pick(data)
        self.write(name, self.holds[name][0] + letter)

    @precondition(lambda self: self.holds)
    @rule(data=st.data())
    def publish_and_trim(self, data):
        name = self.pick(data)
        text, pages, published = self.holds[name]
        self.ledger.publish(*name, keys_of(text)[published:])
        self.ledger.trim(*name, len(text))
        pools = zip(self.pools, pages, strict=True)
        kept = [{place: known[place] for place in pool.needed_after(len(text))} for pool, known in pools]
        self.holds[name] = (text, kept, len(text))

    @precondition(lambda self: self.holds)
    @rule(data=st.data(), owner=owners)
    def pull_a_copy(self, data, owner):
        """The original stands for another cache's hold. Only the pages that were not found here are written."""
        name, hold = self.pick(data), next(self.numbers)
        (text, _, published), original = self.holds[name], self.ledger.holds[name]
        if (found := self.ledger.admit_copy(owner, hold, original)) is not None:
            pages = by_place(self.ledger.holds[owner, hold].pages)
            for memory, known, skipped in zip(self.memory, pages, found, strict=True):
                memory.update((page, text[: place + 1]) for place, page in list(known.items())[skipped:])
            self.ledger.publish(owner, hold, list(original.keys))
            self.holds[owner, hold] = (text, pages, published)

    @precondition(lambda self: self.holds)
    @rule(data=st.data())
    def release_twice(self, data):
        name = self.pick(data)
        self.ledger.release(*name)
        self.ledger.release(*name)
        del self.holds[name]

    @precondition(lambda self: self.holds)
    @rule(data=st.data(), request=st.sampled_from("rs"))
    def lease(self, data, request):
        name = self.pick(data)
        held = self.holds.pop(name)
        self.ledger.lease(*name, str(name), request, held[0])
        self.leases[str(name)] = (*held, request, self.clock.now + LEASE_SECONDS)

    @precondition(lambda self: self.leases)
    @rule(data=st.data(), owner=owners)
    def adopt(self, data, owner):
        lease, hold = self.pick_lease(data), next(self.numbers)
        text, pages, published, *_ = self.leases.pop(lease)
        assert self.ledger.adopt(owner, hold, lease, "another prompt") is None
        assert by_place(self.ledger.adopt(owner, hold, lease, text).pages) == pages
        self.holds[owner, hold] = (text, pages, published)
        self.spent.append(lease)

    @rule(owner=owners, text=st.text("xy", min_size=1, max_size=2))
    def replay_spent_leases(self, owner, text):
        assert not any(self.ledger.adopt(owner, next(self.numbers), lease, text) for lease in self.spent)

    @rule(request=st.sampled_from("rs"))
    def revoke(self, request):
        self.ledger.revoke(request)
        self.spend(lambda lease: lease[3] == request)

    @rule(request=st.sampled_from("rs"))
    def renew(self, request):
        self.ledger.renew({request})
        for name, lease in self.leases.items():
            if lease[3] == request:
                self.leases[name] = (*lease[:4], self.clock.now + LEASE_SECONDS)

    @rule(seconds=st.sampled_from([3, 8]))
    def time_passes(self, seconds):
        self.clock.now += seconds
        self.ledger.expire()
        self.spend(lambda lease: lease[4] <= self.clock.now)

    @rule(owner=owners)
    def worker_dies(self, owner):
        self.ledger.drop(owner)
        self.holds = {name: held for name, held in self.holds.items() if name[0] != owner}

    @invariant()
    def holders_read_their_own_content_and_nothing_else_is_held(self):
        held = [*self.holds.values(), *self.leases.values()]
        for index, (pool, allocator) in enumerate(zip(self.pools, self.ledger.store.allocators, strict=True)):
            for text, pages, *_ in held:
                assert set(pool.needed_after(len(text))) <= pages[index].keys()
                assert all(self.memory[index][page] == text[: place + 1] for place, page in pages[index].items())
            assert allocator.in_use == len({page for _, pages, *_ in held for page in pages[index].values()})
        assert self.ledger.leases.keys() == self.leases.keys()


TestLedger = LedgerMachine.TestCase
TestLedger.settings = settings(max_examples=60, stateful_step_count=60, derandomize=True, deadline=None, database=None)


def test_a_long_prompt_is_not_starved_by_another_workers_short_ones():
    clock = Clock()
    ledger = ledger_of(PAGES, clock)
    assert ledger.admit("short", 0, [], 4)
    assert ledger.admit("long", 0, [], 10, Standing("long", 1)) is None
    assert ledger.admit("short", 1, [], 2, Standing("later", 2)) is None
    ledger.release("short", 0)
    assert ledger.admit("long", 0, [], 10, Standing("long", 1))


def test_a_worker_that_stops_asking_loses_its_place():
    clock = Clock()
    ledger = ledger_of(PAGES, clock)
    assert ledger.admit("short", 0, [], 4)
    assert ledger.admit("hung", 0, [], 10, Standing("long", 1)) is None
    assert ledger.admit("short", 1, [], 2, Standing("later", 2)) is None
    clock.now += TURN_SECONDS
    ledger.expire()
    assert ledger.admit("short", 1, [], 2, Standing("later", 2))


def test_a_hold_that_cannot_grow_gets_nothing_and_the_youngest_is_recalled():
    clock = Clock()
    ledger = ledger_of(7, clock)
    for turn, owner in enumerate(["oldest", "dead", "hung"]):
        assert ledger.admit(owner, 0, [], 1, Standing(owner, turn))
    for _ in range(2):
        assert ledger.grow("oldest", [(0, 6, 6)]) == [None]
    assert ledger.store.allocators[0].in_use == 3
    assert [ledger.recalls.tell(owner) for owner in ("oldest", "dead", "hung", "hung")] == [[], [], [0], []]
    assert ledger.admit("newcomer", 0, [], 1, Standing("newcomer", 3)) is None

    clock.now += TURN_SECONDS
    assert ledger.grow("oldest", [(0, 6, 6)]) == [None]
    assert ledger.recalls.tell("dead") == [0]
    ledger.drop("dead")
    assert ledger.grow("oldest", [(0, 6, 6)]) != [None]


def test_the_tail_of_the_least_recent_prefix_is_evicted_first():
    ledger = ledger_of(4)
    for hold, text in enumerate(["xx", "yy"]):
        ledger.admit("a", hold, [], 2)
        ledger.publish("a", hold, keys_of(text))
        ledger.release("a", hold)
    ledger.admit("a", 2, [], 1)
    assert [ledger.store.hit(keys_of(text)) for text in ("xx", "yy")] == [1, 2]


def test_a_key_depends_on_the_salt_and_on_every_earlier_token():
    tokens = np.arange(200, dtype=np.int32)
    keys = Blocks(64).keys("", tokens, 200)
    assert keys == [digest("", tokens[:end]) for end in (64, 128, 192)]
    assert Blocks(64).keys("", tokens, 200, first=2) == keys[2:]
    assert Blocks(64, lookahead=1).keys("", tokens, 192, first=1) == [digest("", tokens[:end]) for end in (129, 193)]
    assert not {*keys} & {*Blocks(64).keys("tenant", tokens, 200)}
    tokens[70] += 1
    assert [ours == theirs for ours, theirs in zip(keys, Blocks(64).keys("", tokens, 200), strict=True)] == [
        True,
        False,
        False,
    ]


@pytest.mark.parametrize("spoil", [lambda text: "x" + text, lambda text: text[:-1], lambda _: "", lambda _: "é.é"])
def test_only_a_ticket_sealed_with_the_secret_opens(spoil):
    ticket = Ticket("127.0.0.1:1", "lease", 1.5)
    assert Ticket.open(ticket.seal("secret"), "secret") == ticket
    assert Ticket.open(ticket.seal("secret"), "other") is None
    assert Ticket.open(spoil(ticket.seal("secret")), "secret") is None
