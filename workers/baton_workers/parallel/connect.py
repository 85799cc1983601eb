"""Connecting a worker's ranks, before any of them loads: a wrong network shows at once, and no slow rank is late."""

import logging
import os
import sys
from datetime import timedelta

import torch
import torch.distributed as dist

from baton_runtime.lifetime import LOOPBACK
from baton_workers.cache.memory import CPU
from baton_workers.parallel.groups import Group, Groups
from baton_workers.parallel.ranks import Assignment

# A download may take any time. The front end notices a rank that has ended or is stuck, so torch need not.
PATIENCE = timedelta(days=7)

log = logging.getLogger(__name__)


def connect(assignment: Assignment, devices: list[int]) -> Groups:
    """`devices` has every rank's."""
    rank, size = assignment.rank, len(devices)
    if size == 1:
        return Groups()
    for variable in ("GLOO_SOCKET_IFNAME", "NCCL_SOCKET_IFNAME"):  # the ranks share a host, and have no authentication
        os.environ.setdefault(variable, "lo" if sys.platform == "linux" else "lo0")
    store = dist.TCPStore(
        LOOPBACK, assignment.store_port, is_master=rank == 0, timeout=PATIENCE, master_listen_fd=assignment.store_socket
    )
    dist.init_process_group("gloo", store=store, rank=rank, world_size=size, timeout=PATIENCE)
    hosts = Group(rank, size, dist.group.WORLD)
    if CPU in devices:
        torch.set_num_threads(max(torch.get_num_threads() // len(devices), 1))
        backend, device = "gloo", torch.device("cpu")
    else:
        backend, device = "nccl", torch.device("cuda", devices[rank])
        _allow_shared_cards(store, hosts, device)
    tensor = Group(rank, size, dist.new_group(backend=backend, timeout=PATIENCE))
    _prove(tensor, device)
    log.info("rank %d of %d has connected by %s", rank, size, backend)
    return Groups(tensor=tensor, experts=tensor, hosts=hosts)


def _allow_shared_cards(store: dist.Store, ranks: Group, device: torch.device) -> None:
    """NCCL refuses two ranks of one host on one card. If each claims a host of its own, it joins them by sockets."""
    store.set(f"card {ranks.rank}", str(torch.cuda.get_device_properties(device).uuid))
    cards = {store.get(f"card {rank}") for rank in range(ranks.size)}
    if len(cards) < ranks.size:
        log.warning("ranks share a GPU, so NCCL joins them by sockets, which is slow")
        os.environ.update(NCCL_HOSTID=f"baton-rank-{ranks.rank}", NCCL_IB_DISABLE="1")


def _prove(group: Group, device: torch.device) -> None:
    """NCCL connects at a group's first collective."""
    count = int(group.all_reduce(torch.ones(1, device=device)).item())
    if count != group.size:
        raise RuntimeError(f"a sum over {group.size} ranks counted {count}")
