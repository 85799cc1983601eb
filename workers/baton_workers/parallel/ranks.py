"""A worker's ranks as processes, which its front end starts and watches. Imports no torch.

Each channel is a pair of sockets that no other process can address. A rank's standard input is its channel to the
front end, which says nothing after the `Assignment`.
"""

import queue
import secrets
import socket
import subprocess
import threading
from contextlib import ExitStack, suppress

from msgspec import Struct

from baton_protocol.cluster import Fingerprint
from baton_runtime import lifetime
from baton_runtime.channel import Channel
from baton_runtime.errors import StartupError
from baton_runtime.settings.commands import WorkerSettings
from baton_workers.cache.keys import Blocks


class Assignment(Struct):
    """Sockets are named by their file descriptors."""

    rank: int
    owner: str  # names the worker to its cache, and is the same on every rank
    store_port: int  # where the process groups meet
    step_sockets: list[int]  # rank 0 has one to each of the others, and they have one to it
    store_socket: int | None = None  # only the first member's rank 0 has it
    job_socket: int | None = None  # rank 0's


class Ready(Struct, tag=True):
    vocab_size: int
    context: int
    sequences: int
    blocks: Blocks
    backends: dict[str, str]
    fingerprint: Fingerprint


class Refused(Struct, tag=True):
    reason: str


def start(settings: WorkerSettings) -> tuple[socket.socket, Ready]:
    """Returns the socket to the engine, which is rank 0's, once every rank is ready. If one ends, so do we."""
    owner, count = secrets.token_hex(8), settings.tensor_parallel_size
    answers: queue.SimpleQueue[tuple[int, Ready | Refused]] = queue.SimpleQueue()
    with ExitStack() as theirs:
        port, listener = settings.master_port if settings.data_parallel_size > 1 else 0, None
        if not settings.data_parallel_rank:
            store = theirs.enter_context(lifetime.bind(settings.master_addr, port))
            store.listen()
            port, listener = store.getsockname()[1], store.fileno()
        engine, jobs = socket.socketpair()
        theirs.enter_context(jobs)
        leader = Assignment(0, owner, port, [], listener, jobs.fileno())
        assignments = [leader]
        for rank in range(1, count):
            leaders_end, followers_end = map(theirs.enter_context, socket.socketpair())
            leader.step_sockets.append(leaders_end.fileno())
            assignments.append(Assignment(rank, owner, port, [followers_end.fileno()]))
        for assignment in assignments:
            process, channel = _spawn(settings, assignment)
            threading.Thread(target=_watch, args=(assignment.rank, process, channel, answers), daemon=True).start()

    ready: dict[int, Ready] = {}
    while len(ready) < count:
        rank, answer = answers.get()
        if isinstance(answer, Refused):
            raise StartupError(answer.reason)
        ready[rank] = answer
    return engine, ready[0]


def _spawn(
    settings: WorkerSettings, assignment: Assignment
) -> tuple[subprocess.Popen[bytes], Channel[Ready | Refused]]:
    sockets = [*assignment.step_sockets, assignment.store_socket, assignment.job_socket]
    ours, theirs = socket.socketpair()
    with theirs:
        passed = [number for number in sockets if number is not None]
        process = lifetime.spawn("baton_workers.rank", settings, stdin=theirs, pass_fds=passed)
    channel: Channel[Ready | Refused] = Channel(ours, Ready | Refused)
    channel.send(assignment)
    return process, channel


def _watch(
    rank: int,
    process: subprocess.Popen[bytes],
    channel: Channel[Ready | Refused],
    answers: queue.SimpleQueue[tuple[int, Ready | Refused]],
) -> None:
    """A worker that has lost a rank cannot be mended. Its requests move elsewhere, and its pages go back."""
    with suppress(EOFError):
        answers.put((rank, channel.receive()))
    lifetime.die(f"rank {rank} ended with code {process.wait()}")
