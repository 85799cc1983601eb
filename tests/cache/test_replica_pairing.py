"""Which of a peer's replicas each replica reads. The GPUs are simulated by CPU memory that has PCI bus ids."""

import random
import subprocess
from collections import Counter
from types import SimpleNamespace

import pytest

from baton_workers.cache.memory.regions import CPU, Copy, Region
from baton_workers.cache.transfer import transport
from baton_workers.cache.transfer.transport import MappedTransport, pair_replicas

HOST = [f"00000000:{bus:02x}:00" for bus in (0x18, 0x2A, 0x3A, 0x5D, 0x9A, 0xAB, 0xBA, 0xDB)]


@pytest.mark.parametrize(
    ("ours", "theirs", "expected"),
    [
        (HOST, HOST, HOST),
        (HOST[4:], HOST, HOST[4:]),
        (HOST[4:], HOST[:4], HOST[:4]),
        (HOST, HOST[4:], HOST[4:] * 2),
        (HOST[:4], HOST[2:6], [HOST[4], HOST[5], HOST[2], HOST[3]]),
        (HOST[:2], ["cpu"], ["cpu", "cpu"]),
    ],
)
def test_pairs_follow_the_bus_ids_in_whatever_order_the_caches_list_their_gpus(ours, theirs, expected):
    rng = random.Random(0)
    for _ in range(20):
        listed, peers = rng.sample(ours, len(ours)), rng.sample(theirs, len(theirs))
        pairs = {bus_id: peers[source] for bus_id, source in zip(listed, pair_replicas(listed, peers), strict=True)}
        assert [pairs[bus_id] for bus_id in ours] == expected


def test_no_replica_has_more_readers_than_it_must():
    rng = random.Random(0)
    for _ in range(200):
        ours, theirs = (rng.sample(HOST, rng.randint(1, 8)) for _ in range(2))
        assert max(Counter(pair_replicas(ours, theirs)).values()) == -(-len(ours) // len(theirs))


def test_a_transport_reads_from_the_replica_with_the_same_bus_id(monkeypatch):
    ours, theirs = ([Region(CPU, 4096) for _ in range(3)] for _ in range(2))
    for number, region in zip((2, 0, 1), theirs, strict=True):
        region.buffer[0] = 10 + number
    our_ids = iter(HOST)
    monkeypatch.setattr(transport, "pci_bus_id", lambda _: next(our_ids))
    peer = SimpleNamespace(
        geometry=SimpleNamespace(size=4096),
        region_names=[region.name for region in theirs],
        pci_bus_ids=[HOST[2], HOST[0], HOST[1]],
    )
    MappedTransport(ours, peer).read([Copy(0, 0, 1)], deadline=0)
    assert [region.buffer[0] for region in ours] == [10, 11, 12]


@pytest.mark.gpu
def test_a_gpus_bus_id_is_the_one_that_nvidia_smi_reports():
    from baton_workers.cache.memory import cuda

    query = ["nvidia-smi", f"--id={cuda.uuid(0)}", "--query-gpu=pci.bus_id", "--format=csv,noheader"]
    assert subprocess.check_output(query, text=True).strip().lower() == f"{cuda.pci_bus_id(0)}.0"
