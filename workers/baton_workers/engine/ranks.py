"""Tensor parallelism. Rank 0 schedules, and writes each plan to the standard input of the other ranks.

Every rank has the whole logits and draws the same tokens, so nothing comes back.
"""

import os
import socket
import subprocess
import sys
import threading
from collections.abc import Callable
from pathlib import Path

import torch
import torch.distributed as dist
from pydantic import BaseModel, ConfigDict

from baton_runtime import flags, lifetime, logs
from baton_runtime.errors import STARTUP_EXIT_CODE
from baton_runtime.lifetime import LOOPBACK
from baton_runtime.settings import WorkerSettings
from baton_workers.cache.memory import CPU
from baton_workers.engine import startup
from baton_workers.engine.runner import ModelRunner
from baton_workers.engine.step import ChunkResult, StepPlan


class Seat(BaseModel):
    """The first line that a rank reads."""

    rank: int
    owner: str
    folder: Path
    port: int


class Order(BaseModel):
    """Every later line."""

    model_config = ConfigDict(ser_json_bytes="base64", val_json_bytes="base64")
    plan: StepPlan


class Leader:
    """A `Runner` whose steps run on every rank."""

    def __init__(self, runner: ModelRunner, followers: list[subprocess.Popen[bytes]]) -> None:
        self._runner, self._followers = runner, followers
        self.backends, self.overlaps = runner.backends, runner.overlaps

    def launch(self, plan: StepPlan) -> Callable[[], list[ChunkResult]]:
        if self._followers:
            _send(self._followers, Order.model_construct(plan=plan))
        return self._runner.launch(plan)


def use_device(settings: WorkerSettings, rank: int) -> None:
    """Each thread that computes must call this."""
    devices = startup.rank_devices(settings)
    if devices[rank] != CPU:
        torch.cuda.set_device(devices[rank])


def start_followers(settings: WorkerSettings, folder: Path, owner: str) -> list[subprocess.Popen[bytes]]:
    """Start the other ranks, and join their process group as rank 0. If one of them dies, so does this process."""
    if settings.tensor_parallel_size == 1:
        return []
    listener = socket.create_server((LOOPBACK, 0))
    port, followers = listener.getsockname()[1], []
    for rank in range(1, settings.tensor_parallel_size):
        follower = lifetime.spawn(__name__, settings, stdin=subprocess.PIPE)
        _send([follower], Seat(rank=rank, owner=owner, folder=folder, port=port))
        threading.Thread(target=_watch, args=(follower, rank), daemon=True).start()
        followers.append(follower)
    _join_group(settings, 0, dist.TCPStore(LOOPBACK, port, is_master=True, master_listen_fd=listener.detach()))
    return followers


def _send(followers: list[subprocess.Popen[bytes]], message: BaseModel) -> None:
    line = message.model_dump_json().encode() + b"\n"
    for follower in followers:
        assert follower.stdin
        follower.stdin.write(line)
        follower.stdin.flush()


def _watch(follower: subprocess.Popen[bytes], rank: int) -> None:
    code = follower.wait()
    startup.die(f"rank {rank} ended with code {code}", STARTUP_EXIT_CODE if code == STARTUP_EXIT_CODE else 1)


def _join_group(settings: WorkerSettings, rank: int, store: dist.Store) -> None:
    devices = startup.rank_devices(settings)
    for variable in ("GLOO_SOCKET_IFNAME", "NCCL_SOCKET_IFNAME"):  # the ranks share a host, and have no authentication
        os.environ.setdefault(variable, "lo" if sys.platform == "linux" else "lo0")
    if CPU in devices:
        torch.set_num_threads(max(torch.get_num_threads() // len(devices), 1))
    backend = "nccl" if len(set(devices)) == len(devices) else "gloo"  # NCCL refuses two ranks on one GPU
    dist.init_process_group(backend, store=store, rank=rank, world_size=len(devices))


def _follow() -> None:
    settings = flags.parse(WorkerSettings)
    seat = Seat.model_validate_json(sys.stdin.buffer.readline())
    logs.setup(f"{settings.role}.{seat.rank}")
    use_device(settings, seat.rank)
    _join_group(settings, seat.rank, dist.TCPStore(LOOPBACK, seat.port))
    runner = startup.build(settings, seat.folder, seat.rank, seat.owner).runner
    for line in sys.stdin.buffer:
        runner.launch(Order.model_validate_json(line).plan)


if __name__ == "__main__":
    flags.run_main(_follow)
