import numpy as np
import pytest
from hypothesis import settings
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, invariant, precondition, rule

from baton_kernels.layout import PAGE_SIZE
from baton_workers.cache.keys import PAGE_TOKENS, digest, page_keys
from baton_workers.cache.ledger import TURN_SECONDS, Ledger
from baton_workers.cache.ticket import Ticket

PAGES, LEASE_SECONDS = 12, 10
owners = st.sampled_from("abc")


class Clock:
    now = 0.0

    def __call__(self):
        return self.now


def keys_of(text):
    """A prompt is a string with one letter a page, and a page's key is the prefix that it ends."""
    return [text[: end + 1] for end in range(len(text))]


class LedgerMachine(RuleBasedStateMachine):
    """Workers write what each page should hold, and no rule may ever change what a holder reads."""

    def __init__(self):
        super().__init__()
        self.clock = Clock()
        self.ledger = Ledger(PAGES, LEASE_SECONDS, self.clock)
        self.memory = {}
        self.holds = {}  # (owner, hold) -> (text, pages, published)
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

    @rule(owner=owners, text=st.text("xy", min_size=1, max_size=5))
    def admit(self, owner, text):
        hold, keys = next(self.numbers), keys_of(text)
        if room := self.ledger.admit(owner, hold, keys[:-1], len(text)):
            pages, matched = room
            self.memory.update(zip(pages[matched:], keys[matched:], strict=True))
            self.holds[owner, hold] = (text, pages, matched)

    @precondition(lambda self: self.holds)
    @rule(data=st.data(), letter=st.sampled_from("xy"))
    def grow(self, data, letter):
        owner, hold = name = self.pick(data)
        text, pages, published = self.holds[name]
        for page in self.ledger.grow(owner, [hold]):
            self.memory[page] = text + letter
            self.holds[name] = (text + letter, [*pages, page], published)

    @precondition(lambda self: self.holds)
    @rule(data=st.data())
    def publish(self, data):
        name = self.pick(data)
        text, pages, published = self.holds[name]
        self.ledger.publish(*name, keys_of(text)[published:])
        self.holds[name] = (text, pages, len(text))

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
        assert self.ledger.adopt(owner, hold, lease, text).pages == pages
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
        for text, pages, *_ in held:
            assert [self.memory[page] for page in pages] == keys_of(text)
        assert PAGES - self.ledger.allocator.available == len({page for _, pages, *_ in held for page in pages})
        assert self.ledger.leases.keys() == self.leases.keys()


TestLedger = LedgerMachine.TestCase
TestLedger.settings = settings(max_examples=60, stateful_step_count=60, derandomize=True, deadline=None, database=None)


def test_a_long_prompt_is_not_starved_by_another_workers_short_ones():
    clock = Clock()
    ledger = Ledger(PAGES, LEASE_SECONDS, clock)
    assert ledger.admit("short", 0, [], 4)
    assert ledger.admit("long", 0, [], 10) is None
    assert ledger.admit("short", 1, [], 2) is None
    ledger.release("short", 0)
    assert ledger.admit("long", 0, [], 10)


def test_a_worker_that_stops_asking_loses_its_place():
    clock = Clock()
    ledger = Ledger(PAGES, LEASE_SECONDS, clock)
    assert ledger.admit("short", 0, [], 4)
    assert ledger.admit("hung", 0, [], 10) is None
    clock.now += TURN_SECONDS
    ledger.expire()
    assert ledger.admit("short", 1, [], 2)


def test_the_tail_of_the_least_recent_prefix_is_evicted_first():
    ledger = Ledger(4, LEASE_SECONDS)
    for hold, text in enumerate(["xx", "yy"]):
        ledger.admit("a", hold, [], 2)
        ledger.publish("a", hold, keys_of(text))
        ledger.release("a", hold)
    ledger.admit("a", 2, [], 1)
    assert [len(ledger.allocator.match(keys_of(text))) for text in ("xx", "yy")] == [1, 2]


def test_a_key_depends_on_the_salt_and_on_every_earlier_token():
    tokens = np.arange(200, dtype=np.int32)
    keys = page_keys("", tokens)
    assert PAGE_TOKENS == PAGE_SIZE
    assert keys == [digest("", tokens[:end]) for end in (64, 128, 192)]
    assert page_keys("", tokens, first=2) == keys[2:]
    assert not {*keys} & {*page_keys("tenant", tokens)}
    tokens[70] += 1
    assert [ours == theirs for ours, theirs in zip(keys, page_keys("", tokens), strict=True)] == [True, False, False]


@pytest.mark.parametrize("spoil", [lambda text: "x" + text, lambda text: text[:-1], lambda _: "", lambda _: "é.é"])
def test_only_a_ticket_sealed_with_the_secret_opens(spoil):
    ticket = Ticket("127.0.0.1:1", "lease", 1.5)
    assert Ticket.open(ticket.seal("secret"), "secret") == ticket
    assert Ticket.open(ticket.seal("secret"), "other") is None
    assert Ticket.open(spoil(ticket.seal("secret")), "secret") is None
