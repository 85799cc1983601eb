"""Start-up rendezvous: the front ends of the DP ranks connect, and monitor each other until all have loaded.

torch's process groups cannot do this. They wait for a rank that has died, and would pair a restarted rank with the
addresses that its predecessor left in the store. So every other DP rank keeps a connection to DP rank 0, which tells it
the port of a store that serves this one start. If a connection ends or falls silent, both of its ends exit, and so all
DP ranks start again together. Once they serve, `DPCoordinator` detects the loss of a DP rank.
"""

import hmac
import logging
import socket
import threading
import time
from collections.abc import Callable
from contextlib import suppress

from msgspec import DecodeError, Struct

from baton_protocol.cluster import describe_mismatch
from baton_runtime import network, processes
from baton_runtime.channel import Channel
from baton_runtime.errors import StartupError
from baton_runtime.settings.commands import WorkerSettings

RENDEZVOUS_SECONDS = 600  # how far apart the hosts may start. They connect before the weights are downloaded
HEARTBEAT_SECONDS = 0.25
# The settings that decide which collectives a rank runs, or which of the experts' weights it has.
SHARED_SETTINGS = (
    "role",
    "data_parallel_size",
    "tensor_parallel_size",
    "enable_expert_parallel",
    "disable_custom_all_reduce",
    "dtype",
    "max_model_len",
    "max_num_batched_tokens",
    "max_num_seqs",
    "target_itl_ms",
    "decode_backend",
    "prefill_backend",
    "enforce_eager",
    "deterministic",
    "speculative_config",
)

log = logging.getLogger(__name__)


class Hello(Struct, tag=True):
    secret: str
    dp_rank: int
    flags: dict[str, str]  # the values of SHARED_SETTINGS


class Welcome(Struct, tag=True):
    store_port: int


class Heartbeat(Struct, tag=True):
    pass


class Loaded(Struct, tag=True):
    """To DP rank 0 it means that the sender is ready. From DP rank 0 it means that all are."""


class StartupFailed(Struct, tag=True):
    reason: str


Message = Hello | Welcome | Heartbeat | Loaded | StartupFailed


class Rendezvous:
    def __init__(
        self, settings: WorkerSettings, on_event: Callable[[Loaded | StartupFailed], None], started: threading.Event
    ) -> None:
        """`on_event` is called from other threads. Once `started` is set, a closed connection is not an error."""
        self._settings, self._on_event, self._started = settings, on_event, started
        values = {"--" + name.replace("_", "-"): getattr(settings, name) for name in SHARED_SETTINGS}
        self._flags = {flag: "not given" if value is None else str(value) for flag, value in values.items()}
        self._peers: dict[int, Channel[Message]] = {}  # by DP rank

    def lead(self, store_port: int) -> None:
        """As DP rank 0, accept the others in the background."""
        listener = network.bind(self._settings.master_addr, self._settings.master_port)
        listener.listen()
        listener.settimeout(HEARTBEAT_SECONDS)
        threading.Thread(target=self._accept, args=(listener, store_port), daemon=True).start()

    def join(self) -> int:
        """As another DP rank, wait for DP rank 0, and return the port of its store."""
        channel = self._peers[0] = self._open(self._connect())
        channel.send(Hello(self._settings.cluster_secret, self._settings.data_parallel_rank or 0, self._flags))
        try:
            reply = channel.receive()
        except (EOFError, DecodeError):
            processes.die(f"what listens at --master-port {self._settings.master_port} did not answer as DP rank 0")
        if isinstance(reply, StartupFailed):
            raise StartupError(reply.reason)
        assert isinstance(reply, Welcome)
        threading.Thread(target=self._watch, args=(0, channel), daemon=True).start()
        return reply.store_port

    def broadcast(self, event: Loaded | StartupFailed) -> None:
        for channel in list(self._peers.values()):
            channel.send(event)

    def _open(self, connection: socket.socket) -> Channel[Message]:
        connection.settimeout(self._settings.stuck_seconds)
        return Channel(connection, Message)

    def _connect(self) -> socket.socket:
        host, port = self._settings.master_addr, self._settings.master_port
        deadline = time.monotonic() + RENDEZVOUS_SECONDS
        log.info("waiting for DP rank 0 at %s:%d", host, port)
        while True:
            try:
                return socket.create_connection((host, port), self._settings.stuck_seconds)
            except socket.gaierror as error:
                raise StartupError(f"there is no route to --master-addr {host}: {error.strerror}") from None
            except OSError as error:
                if time.monotonic() > deadline:
                    processes.die(f"DP rank 0 has not answered at {host}:{port} for {RENDEZVOUS_SECONDS} s: {error}")
                time.sleep(HEARTBEAT_SECONDS)

    def _accept(self, listener: socket.socket, store_port: int) -> None:
        deadline = time.monotonic() + RENDEZVOUS_SECONDS
        with listener:
            while missing := [rank for rank in range(1, self._settings.data_parallel_size) if rank not in self._peers]:
                if time.monotonic() > deadline:
                    processes.die(f"DP ranks {missing} have not connected within {RENDEZVOUS_SECONDS} s")
                with suppress(TimeoutError):
                    channel = self._open(listener.accept()[0])
                    threading.Thread(target=self._handshake, args=(channel, store_port), daemon=True).start()

    def _handshake(self, channel: Channel[Message], store_port: int) -> None:
        with suppress(EOFError, DecodeError):  # ignore clients that are not DP ranks, such as a port check
            if isinstance(hello := channel.receive(), Hello):
                if mismatch := self._mismatch(hello):
                    channel.send(StartupFailed(f"DP rank 0 refused this worker: {mismatch}"))
                elif self._peers.setdefault(hello.dp_rank, channel) is not channel:
                    processes.die(
                        f"DP rank {hello.dp_rank} connected twice: it restarted, or two hosts have its number"
                    )
                else:
                    channel.send(Welcome(store_port))
                    self._watch(hello.dp_rank, channel)
                    return
        channel.close()

    def _mismatch(self, hello: Hello) -> str:
        if not hmac.compare_digest(hello.secret.encode(), self._settings.cluster_secret.encode()):
            return "it has another cluster secret"
        difference = describe_mismatch(self._flags, hello.flags)
        return difference and f"its {difference}"

    def _watch(self, dp_rank: int, channel: Channel[Message]) -> None:
        def send_heartbeats() -> None:
            while not self._started.wait(HEARTBEAT_SECONDS):
                channel.send(Heartbeat())

        threading.Thread(target=send_heartbeats, daemon=True).start()
        for message in channel:
            if isinstance(message, Loaded | StartupFailed):
                self._on_event(message)
                if isinstance(message, StartupFailed) or dp_rank == 0:  # either is that peer's last message
                    return
        if not self._started.is_set():
            processes.die(f"DP rank {dp_rank} ended or fell silent during start-up")
