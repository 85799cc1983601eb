"""Ranks that run the same steps. Rank 0 schedules, and sends each plan to the others.

Every rank has the whole logits and draws the same tokens, so nothing comes back.
"""

import os
import socket
import sys

import torch
import torch.distributed as dist

from baton_runtime.channel import Channel
from baton_runtime.lifetime import LOOPBACK
from baton_workers.cache.memory import CPU
from baton_workers.engine.step import Masks, PendingResults, Runner, StepPlan
from baton_workers.parallel.groups import Groups
from baton_workers.parallel.ranks import Assignment

StepChannel = Channel[StepPlan | Masks]


class Leader:
    """A `Runner` whose steps run on every rank."""

    def __init__(self, runner: Runner, followers: list[StepChannel]) -> None:
        self._runner, self._followers = runner, followers

    def launch(self, plan: StepPlan) -> None:
        for follower in self._followers:
            follower.send(plan)
        self._runner.launch(plan)

    def draw(self, masks: Masks) -> PendingResults:
        for follower in self._followers:
            follower.send(masks)
        return self._runner.draw(masks)


def follow(runner: Runner, leader: StepChannel) -> None:
    for message in leader:
        if isinstance(message, StepPlan):
            runner.launch(message)
        else:
            runner.draw(message)


def step_channels(assignment: Assignment) -> list[StepChannel]:
    return [Channel(socket.socket(fileno=number), StepPlan | Masks) for number in assignment.step_sockets]


def join_groups(assignment: Assignment, devices: list[int]) -> Groups:
    """`devices` has every rank's."""
    if len(devices) == 1:
        return Groups()
    for variable in ("GLOO_SOCKET_IFNAME", "NCCL_SOCKET_IFNAME"):  # the ranks share a host, and have no authentication
        os.environ.setdefault(variable, "lo" if sys.platform == "linux" else "lo0")
    if CPU in devices:
        torch.set_num_threads(max(torch.get_num_threads() // len(devices), 1))
    leads = assignment.rank == 0
    store = dist.TCPStore(LOOPBACK, assignment.store_port, is_master=leads, master_listen_fd=assignment.store_socket)
    backend = "nccl" if len(set(devices)) == len(devices) else "gloo"  # NCCL refuses two ranks on one GPU
    dist.init_process_group(backend, store=store, rank=assignment.rank, world_size=len(devices))
    return Groups.tensor_parallel(assignment.rank, len(devices), dist.group.WORLD)
