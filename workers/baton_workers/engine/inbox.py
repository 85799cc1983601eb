"""The scheduler's input queue: commands from the front end, and preemption requests from the cache.

Leases are claimed and grammars compiled on other threads, so that no step waits for them.
"""

import logging
import queue
import time
from collections.abc import Callable, Iterable
from concurrent.futures import Future, ThreadPoolExecutor
from functools import partial

from baton_protocol.errors import ApiError
from baton_workers.cache.client import CacheClient
from baton_workers.cache.messages import AwaitPreemptions, ClaimedLease, ClaimLease
from baton_workers.engine.interface import Constraint, DrainState, GrammarSpec
from baton_workers.engine.messages import Abort, Command, EndLeases, Resume, SetDrainState, Submit, Suspend
from baton_workers.engine.scheduler import Scheduler
from baton_workers.engine.sequence import Sequence, sequences_of

GRAMMAR_THREADS = 4

log = logging.getLogger(__name__)

StartGrammar = Callable[[GrammarSpec, Iterable[int]], Constraint]  # returns the matcher after the given tokens
Claims = dict[Sequence, Future[ClaimedLease | None]]


class Inbox:
    """`receive` runs on the thread that reads commands. Only `deliver`, on the engine thread, calls the scheduler."""

    def __init__(self, scheduler: Scheduler, cache: CacheClient, start_grammar: StartGrammar) -> None:
        self._scheduler, self._cache, self._start_grammar = scheduler, cache, start_grammar
        self._calls: queue.SimpleQueue[Callable[[], None]] = queue.SimpleQueue()
        self._grammar_threads = ThreadPoolExecutor(GRAMMAR_THREADS, "grammar")
        self.drain_state = DrainState.SERVING  # as the front end last reported it
        self._await_preemptions()

    def receive(self, command: Command) -> None:
        match command:
            case Submit():
                self._submit(command)
            case Abort(seq_id):
                self._calls.put(partial(self._scheduler.abort, seq_id))
            case EndLeases(request_id):
                self._calls.put(partial(self._scheduler.end_leases, request_id))
            case Suspend(group_id):
                self._calls.put(partial(self._scheduler.suspend, group_id))
            case Resume(group_id):
                self._calls.put(partial(self._scheduler.resume, group_id))
            case SetDrainState(drain_state):
                self.drain_state = drain_state

    def deliver(self, wait_seconds: float) -> None:
        try:
            self._calls.get(timeout=wait_seconds)()
            while True:
                self._calls.get_nowait()()
        except queue.Empty:
            pass

    def _await_preemptions(self) -> None:
        self._cache.ask(AwaitPreemptions()).add_done_callback(self._on_preemptions)

    def _on_preemptions(self, reply: Future[list[int] | None]) -> None:
        if not reply.exception():  # An exception means that the cache has died, and this process is about to exit.
            for seq_id in reply.result() or ():
                self._calls.put(partial(self._scheduler.preempt, seq_id))
            self._await_preemptions()

    def _submit(self, submit: Submit) -> None:
        sequences = sequences_of(submit.first_seq_id, submit.expand_jobs(), time.time())
        self._for_each(self._scheduler.register, sequences)  # The cache may preempt a sequence as soon as it has pages.
        claims: Claims = {}
        for sequence in sequences:
            job = sequence.job
            if job.lease and job.generated and not job.prompt_logprobs:
                # Claim the lease on arrival, so that it cannot expire while the sequence is queued.
                claim = ClaimLease(sequence.seq_id, job.lease, sequence.prompt_hash, submit.log_id)
                claims[sequence] = self._cache.ask(claim)
        if any(job.grammar for job in submit.jobs):
            self._grammar_threads.submit(self._compile_grammars, sequences, claims)
        else:
            self._queue(sequences, claims)

    def _compile_grammars(self, sequences: list[Sequence], claims: Claims) -> None:
        try:
            for sequence in sequences:
                if grammar := sequence.job.grammar:
                    sequence.set_constraint(self._start_grammar(grammar, sequence.job.generated))
        except ApiError as error:
            self._for_each(partial(self._scheduler.fail, error=error), sequences)
        except BaseException:  # A Rust panic in the grammar library is not an `Exception`.
            log.exception("a grammar could not be compiled")
            failure = ApiError(500, "The worker failed to compile the grammar. Its log has the cause.")
            self._for_each(partial(self._scheduler.fail, error=failure), sequences)
        else:
            self._queue(sequences, claims)

    def _queue(self, sequences: list[Sequence], claims: Claims) -> None:
        self._for_each(self._scheduler.add, [sequence for sequence in sequences if sequence not in claims])
        for sequence, claim in claims.items():
            claim.add_done_callback(partial(self._on_claimed, sequence))

    def _on_claimed(self, sequence: Sequence, claim: Future[ClaimedLease | None]) -> None:
        self._calls.put(lambda: self._scheduler.add(sequence, claim.result()))

    def _for_each(self, call: Callable[[Sequence], None], sequences: list[Sequence]) -> None:
        """Queue the calls as one item, so that no step is planned between them."""

        def call_each() -> None:
            for sequence in sequences:
                call(sequence)

        self._calls.put(call_each)
