"""Time Baton's kernels and every installed peer on the same inputs, after checking each against the torch twin."""

import argparse
import json
import statistics
import sys
from pathlib import Path
from typing import NamedTuple

import torch
from timing import Row

OPS = ("sparse_decode", "sparse_prefill", "indexer_decode", "indexer_prefill")
FIELDS = ("op", "heads", "batch", "context", "baton_us", "auto_us", "best_peer", "best_peer_us", "floor_us")
HEADER = f"{'op':16}{'heads':>6}{'batch':>6}{'context':>8}{'floor':>9}{'baton':>9}{'auto':>9}{'speed-up':>9}  peers"
LEVEL = 0.98  # two timings of one kernel can differ by this much


class Target(NamedTuple):
    """A speed-up over the best peer. Empty `heads` or `batches` mean all."""

    op: str
    column: str
    speedup: float
    heads: tuple[int, ...] = ()
    batches: tuple[int, ...] = ()
    every_row: bool = False  # else the geometric mean counts


TARGETS = (
    Target("sparse_decode", "baton_us", 1.5, (8,), (8, 32, 128)),
    Target("sparse_decode", "baton_us", 1.5, (16,), (8, 32, 128)),
    Target("sparse_decode", "baton_us", 1.0, (8, 16), (1,), every_row=True),
    Target("sparse_decode", "auto_us", LEVEL, (64, 128), every_row=True),
    Target("sparse_decode", "baton_us", 1 / 1.5, (64, 128), every_row=True),
    Target("sparse_prefill", "baton_us", 1.4, (16,), every_row=True),
    Target("sparse_prefill", "auto_us", LEVEL, (128,), every_row=True),
    Target("indexer_decode", "baton_us", 1.2),
    Target("indexer_prefill", "baton_us", 1.2),
)


def line(row: Row) -> str:
    times = "".join(f"{micros:9.1f}" for micros in (row.floor_us, row.baton_us, row.auto_us))
    speedup = f"{row.best_peer_us / row.baton_us:.2f}" if row.best_peer_us else "-"
    peers = ", ".join(f"{name} {micros:.1f}" for name, micros in row.peers.items())
    return f"{row.op:16}{row.heads:6}{row.batch:6}{row.context:8}{times}{speedup:>9}  {peers}"


def verdict(target: Target, rows: list[Row]) -> str:
    speedups = [
        row.best_peer_us / getattr(row, target.column)
        for row in rows
        if row.op == target.op and row.best_peer_us
        if row.heads in (target.heads or [row.heads]) and row.batch in (target.batches or [row.batch])
    ]
    shapes = f"heads {list(target.heads) or 'all'}, batches {list(target.batches) or 'all'}"
    title = f"{target.op}, {target.column.removesuffix('_us')}, {shapes}"
    if not speedups:
        return f"{title}: no peer is installed"
    mean, least = statistics.geometric_mean(speedups), min(speedups)
    met = "met" if (least if target.every_row else mean) >= target.speedup else "MISSED"
    scope = "in every row" if target.every_row else "as a mean"
    return f"{title}: geometric mean {mean:.2f}, least {least:.2f}; {target.speedup:.2f} {scope} is {met}"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--ops", nargs="+", choices=OPS, default=OPS, help="the operations to time")
    parser.add_argument("--json", type=Path, metavar="FILE", help="also write the rows to this file")
    arguments = parser.parse_args()
    if not torch.cuda.is_available():
        sys.exit("the kernel benchmark needs a CUDA card")
    if arguments.json and not arguments.json.parent.is_dir():
        sys.exit(f"--json: there is no folder {arguments.json.parent}")
    import attention_cases
    import indexer_cases

    torch.manual_seed(0)
    print(f"{torch.cuda.get_device_name()}, torch {torch.__version__}; microseconds a call\n{HEADER}")
    rows = []
    for module in attention_cases, indexer_cases:
        for row in module.cases(arguments.ops):
            rows.append(row)
            print(line(row), flush=True)
    print("", *(verdict(target, rows) for target in TARGETS if target.op in arguments.ops), sep="\n")
    if arguments.json:
        records = [{field: getattr(row, field) for field in FIELDS} for row in rows]
        arguments.json.write_text(json.dumps(records, indent=1) + "\n")


if __name__ == "__main__":
    main()
