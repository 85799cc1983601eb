"""The plain Triton kernels give their references' results, in Triton's interpreter. No GPU is needed."""

import ast
import os
import subprocess
import sys
from pathlib import Path
from xml.etree import ElementTree

import pytest

pytest.importorskip("triton")

KERNELS = {
    "attention.compressed.portable": ["attend", "merge"],
    "attention.compressed.prologue": ["write_kv", "write_entries", "prepare_queries"],
    "attention.portable": ["_attend", "_merge"],
    "engram.gpu": ["_write_classes", "_hash", "_gather", "_gate"],
    "gemm.activations": ["_reduce_and_quantize"],
    "gemm.serial_k": ["_serial_k_gemm"],
    "gemm.split_k": ["_split_k_gemm"],
    "hyper_connections.read": ["read_streams", "read_shifted", "finish_logits"],
    "hyper_connections.write": ["write_streams", "write_only"],
    "indexer.candidates": ["_score_blocks", "_score_candidates", "_candidates_to_slots"],
    "indexer.scores": ["score_portable"],
    "kv_cache.kernels": ["write_latents", "write_keys", "rope_heads", "gather"],
    "kv_cache.sliding_tables.gpu": ["_update_tables"],
    "mla.kernels": ["write_kv", "absorb_queries", "project_values"],
    "moe.dispatch": ["_combine"],
    "moe.grouped_gemm": ["_grouped_gemm", "_grouped_gemm_short_k"],
    "moe.router": ["_route_grouped", "_route_sqrt_softplus"],
    "norm.gpu": ["_rms_norm"],
    "ordered_sum.gpu": ["_ordered_sum"],
    "sampling.gpu": ["_chunk_argmax", "_sample", "_process_logits"],
    "sampling.state.gpu": ["_resolve", "_accept", "_draft_ngram"],
}


def test_the_gpu_tests_small_cases_pass_in_the_interpreter(tmp_path):
    """They need a process of their own, because Triton reads TRITON_INTERPRET when it is imported."""
    report = tmp_path / "report.xml"
    options = ["-q", "-m", "gpu and interpreted", f"--junit-xml={report}", "-o", "junit_family=legacy"]
    ran = subprocess.run(
        [sys.executable, "-m", "pytest", "-p", "no:cacheprovider", *options, Path(__file__).parent],
        env=os.environ | {"TRITON_INTERPRET": "1"},
        capture_output=True,
        text=True,
    )
    assert ran.returncode == 0, ran.stdout[-6000:] + ran.stderr[-2000:]
    launched = [ast.literal_eval(each.get("value")) for each in ElementTree.parse(report).iter("property")]
    assert all(launched), "a test was skipped, or launched no kernel"
    assert set().union(*launched) == {f"{module}.{name}" for module, names in KERNELS.items() for name in names}
