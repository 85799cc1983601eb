"""Two ways to read another cache's pages. Each blocks, so each peer has a thread to run them on."""

import time
from typing import Protocol

from baton_workers.cache.memory import CPU, CacheHandle, Copy, Region

POLL_SECONDS = 0.0005
IDLE_MICROSECONDS = 10_000  # traffic ends the pause at once


class Transport(Protocol):
    def read(self, copies: list[Copy]) -> None:
        """Make the copies in every replica. Once this returns or raises, nothing more will be written."""

    def close(self) -> None: ...


class MappedTransport:
    """On one host: attach the peer's memory, and copy."""

    def __init__(self, regions: list[Region], peer: CacheHandle) -> None:
        self._pairs = [
            (ours, Region(ours.device, peer.geometry.size, peer.region_names[index % len(peer.region_names)]))
            for index, ours in enumerate(regions)
        ]

    def read(self, copies: list[Copy]) -> None:
        for ours, theirs in self._pairs:
            ours.copy_from(theirs, copies)

    def close(self) -> None:
        for _, theirs in self._pairs:
            theirs.detach()  # or a dead peer's memory would stay allocated


class NixlAgent:
    """A cache's memory, registered with NIXL.

    NIXL's own metadata listener is unauthenticated and stays off: metadata travels over the caches' connection.
    """

    def __init__(self, name: str, regions: list[Region]) -> None:
        try:
            import nixl
        except ImportError as error:
            raise OSError(f"pages move between hosts by NIXL: install Baton's `nixl` extra ({error})") from None
        self.agent, self.regions = nixl.nixl_agent(name, nixl.nixl_agent_config(backends=[])), regions
        # The wrapper's own settings give the progress thread no pause, so it would spin on a core for ever.
        config = nixl.nixlAgentConfig()
        config.useProgThread, config.pthrDelay, config.useListenThread = True, IDLE_MICROSECONDS, False
        config.syncMode = nixl.nixl_thread_sync_t.NIXL_THREAD_SYNC_STRICT.value
        self.agent.agent = nixl.nixlAgent(name, config)
        self.agent.create_backend("UCX")
        self.kind = "DRAM" if regions[0].device == CPU else "VRAM"
        self.agent.register_memory([(r.address, r.size, max(r.device, 0), "") for r in regions], self.kind)


class NixlTransport:
    """Between hosts: a NIXL READ."""

    def __init__(self, local: NixlAgent, peer: CacheHandle, metadata: bytes) -> None:
        self._local, self._peer = local, peer
        self._name = local.agent.add_remote_agent(metadata)

    def read(self, copies: list[Copy]) -> None:
        agent, kind = self._local.agent, self._local.kind
        for index, ours in enumerate(self._local.regions):
            replica = index % len(self._peer.region_addresses)
            address, device = self._peer.region_addresses[replica], max(self._peer.geometry.devices[replica], 0)
            targets = [(ours.address + copy.target, copy.size, max(ours.device, 0)) for copy in copies]
            sources = [(address + copy.source, copy.size, device) for copy in copies]
            transfer = agent.initialize_xfer(
                "READ", agent.get_xfer_descs(targets, kind), agent.get_xfer_descs(sources, kind), self._name
            )
            try:
                state = agent.transfer(transfer)
                while state == "PROC":
                    time.sleep(POLL_SECONDS)
                    state = agent.check_xfer_state(transfer)
            finally:
                transfer.release()
            if state != "DONE":
                raise OSError("the NIXL read failed")

    def close(self) -> None:
        self._local.agent.remove_remote_agent(self._name)
