"""Capacity planning from the config alone: `baton plan`, and a worker's start-up errors."""

import contextlib
import json
import re
import shlex
from unittest import mock

import pytest
import torch

from baton_runtime import flags
from baton_runtime.errors import StartupError
from baton_runtime.settings.commands import PlanSettings, ServeSettings, WorkerSettings
from baton_workers.capacity import planner
from baton_workers.models.families import read_family
from baton_workers.models.interface import Placement
from baton_workers.models.loading import checkpoint
from baton_workers.models.loading.version import Version
from baton_workers.parallel.groups import Groups
from baton_workers.runner import devices, startup
from testkit.checkpoints import KINDS
from testkit.configs import slice_config, v41_flash_config
from tests.models.checks import refusal

V32 = slice_config(layers=61) | {"first_k_dense_replace": 3}
BF16 = V32 | {"quantization_config": None}
SMALL = slice_config(layers=2) | {"quantization_config": None, "n_routed_experts": 16}


@pytest.fixture
def plan(tmp_path, monkeypatch):
    """Runs `baton plan` on a config, as if it had been downloaded from the hub."""
    monkeypatch.setattr(checkpoint, "fetch", lambda *_: tmp_path)

    def run(config, line):
        (tmp_path / "config.json").write_text(json.dumps(config))
        return planner.report(flags.parse(PlanSettings, shlex.split(line)))

    return run


def test_v32_on_eight_h200s_has_the_tokens_that_its_arithmetic_gives(plan):
    *_, sharing, colocated, _, _ = plan(V32, "org/v32 --gpu H200 --gpus 8 --max-model-len 128k").splitlines()
    tokens = [int(re.search(r"1 x ([\d,]+)", row)[1].replace(",", "")) for row in (sharing, colocated)]
    assert tokens[0] < tokens[1] == pytest.approx((0.94 * 139 - 80.3 - 7.7) * 2**30 / 48068, rel=0.03)
    settings = flags.parse(ServeSettings, shlex.split(colocated.partition("baton serve")[2]))
    assert (settings.model, settings.workers, settings.max_model_len) == ("org/v32", [("both", 8, 1)], 128_000)


def test_v32_on_sixteen_h100s_is_one_worker_on_two_hosts(plan):
    row = plan(V32, "org/v32 --gpu h100 --gpus 16").splitlines()[-3]
    words = shlex.split(row.partition("baton worker")[2].replace("NODE", "1"))
    settings = flags.parse(WorkerSettings, [*words, "--cluster-secret=x"])
    assert (settings.tensor_parallel_size, settings.data_parallel_size, settings.nnodes) == (8, 2, 2)
    assert (settings.host, settings.router) == ("ADDRESS", ["http://HOST_0:8000"])


def test_index_topk_costs_cached_tokens_and_is_in_the_command(plan):
    config = KINDS["llama"][1] | {"model_type": "llama"}
    exact, sparse = (plan(config, f"org/llama --gpu h100 {flag}").splitlines()[-3] for flag in ("", "--index-topk 64"))
    tokens = [int(re.search(r"1 x ([\d,]+)", row)[1].replace(",", "")) for row in (exact, sparse)]
    assert tokens[0] / tokens[1] == pytest.approx((656 + 36) / 656, rel=0.01)  # an indexer key takes 36 bytes
    assert flags.parse(ServeSettings, shlex.split(sparse.partition("baton serve")[2])).index_topk == 64


def test_every_layout_of_a_small_model_uses_all_the_gpus(plan):
    rows = plan(SMALL, "org/small --gpu a100 --gpus 4").splitlines()[1:-2]
    workers = [flags.parse(ServeSettings, shlex.split(row.partition("baton serve")[2])).workers for row in rows]
    used = [sum(ranks * dp_size for _, ranks, dp_size in each) for each in workers]
    assert used == [8 if "sharing" in row else 4 for row in rows]
    assert {each[0][1:] for each in workers} == {(1, 1), (1, 4), (2, 1), (2, 2), (4, 1)}


@pytest.mark.parametrize(
    ("line", "sizes"),
    [("--gpus 4 -dp 2", {(1, 2), (2, 2)}), ("--gpus 4 -tp 2", {(2, 1), (2, 2)}), ("-tp 2 -dp 2", {(2, 2)})],
)
def test_tp_and_dp_select_the_layouts(plan, line, sizes):
    rows = plan(SMALL, f"org/small --gpu h200 {line}").splitlines()[1:-2]
    workers = [flags.parse(ServeSettings, shlex.split(row.partition("baton serve")[2])).workers for row in rows]
    assert {worker[1:] for each in workers for worker in each} == sizes


@pytest.mark.parametrize(
    ("config", "line", "layout"),
    [
        (SMALL, "--gpus 1", "-tp 1 --prefill 1 --decode 1"),
        (SMALL, "--gpus 4", "-tp 1 --prefill 2 --decode 2"),
        (SMALL, "-tp 2", "-tp 2 --colocated 1"),
        (V32, "--gpus 8", "-tp 8 --colocated 1"),
    ],
)
def test_the_recommended_layout(plan, config, line, layout):
    assert plan(config, f"org/m --gpu h200 {line}").splitlines()[-1] == f"Recommended: baton serve org/m {layout}"


def test_workers_that_do_not_fit_their_gpus_together_are_advised_to_colocate_and_not_to_add_a_host(tmp_path):
    (tmp_path / "config.json").write_text(json.dumps(V32))
    settings = WorkerSettings(cluster_secret="x", tensor_parallel_size=8, workers_per_device=2)
    placement = Placement(torch.device("cuda"), torch.bfloat16, "fp8", groups=Groups.tensor_parallel(0, 8))
    with mock.patch.object(startup, "total_memory", return_value=98 * 2**30):
        message = refusal(startup._plan, settings, tmp_path, read_family(tmp_path), placement, 1)
    assert message.endswith("it fits 8 such GPUs as `baton serve MODEL -tp 8 --colocated 1`")


@pytest.mark.parametrize(
    ("config", "line", "words"),
    [
        (
            BF16,
            "org/big --gpu h200 --gpus 8",
            "org/big-FP8 if there is one, fits 8 such GPUs as `baton serve MODEL -tp 8 --colocated 1`",
        ),
        (V32, "org/v32 --gpu h200 --gpus 2", "it fits 8 such GPUs as `baton serve MODEL -tp 8 --colocated 1`"),
        (V32, "org/v32 --gpu h100 --gpus 8", "it fits 16 such GPUs as `baton worker MODEL -tp 8 -dp 2 --nnodes 2"),
        (SMALL, "org/small --gpu l40s --gpus 8 --gpu-memory-utilization 0.01", "nor does it fit 64 such GPUs"),
        (SMALL, "org/small --gpu h200 --gpus 4 -tp 4 -dp 2", "no layout of 4 GPUs has -tp 4 -dp 2"),
        (V32, "org/v32 --gpu h100 --gpus 12", "each has 8 GPUs"),
        (V32, "org/v32 --gpu a100 --gpus 8", "use a bfloat16 checkpoint"),
        (v41_flash_config(), "org/v41 --gpu a100 --gpus 8", "use a bfloat16 checkpoint"),
        (SMALL, "org/small --gpu a100 --kv-cache-dtype fp8", "leave out --kv-cache-dtype"),
        (SMALL, "org/small --gpu h200 --max-model-len 10m", "more than the model's"),
        (BF16, "nvidia/Big-NVFP4 --gpu b200 --gpus 8", "does not serve NVFP4"),
        (BF16 | {"quantization_config": {"quant_algo": "NVFP4"}}, "org/big --gpu b200", "does not serve NVFP4"),
    ],
)
def test_a_refusal_names_what_would_work(plan, config, line, words):
    assert words in refusal(plan, config, line)


def test_nvfp4_is_known_by_its_own_file_when_the_config_says_bfloat16(tmp_path):
    (tmp_path / "config.json").write_text(json.dumps(BF16))
    (tmp_path / "hf_quant_config.json").write_text('{"quantization": {"quant_algo": "NVFP4"}}')
    assert "does not serve NVFP4" in refusal(read_family, tmp_path)


def test_a_model_that_does_not_fit_is_refused_before_its_weights_are_fetched(tmp_path, monkeypatch):
    (tmp_path / "config.json").write_text(json.dumps(BF16))
    monkeypatch.setattr(checkpoint, "fetch_weights", fetch_weights := mock.Mock())
    settings = WorkerSettings(cluster_secret="x", model="org/big", device="cpu")
    version = Version.of_small_files(settings, tmp_path)
    assert "does not fit" in refusal(startup.build, settings, version, Groups(), "owner", print)
    assert not fetch_weights.called


def test_beside_a_driver_that_torch_cannot_use_the_log_says_why_the_cpu_was_chosen(tmp_path, monkeypatch, caplog):
    monkeypatch.setattr(devices, "NVIDIA_DRIVER", tmp_path)
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    monkeypatch.setattr(torch.cuda, "init", mock.Mock(side_effect=RuntimeError("The NVIDIA driver\nis too old")))
    devices.use_device(WorkerSettings(cluster_secret="x"), 0)
    assert caplog.messages == ["running on the CPU, though there is an NVIDIA driver: The NVIDIA driver is too old"]


@pytest.mark.parametrize("gpus", ["--gpu h200 --gpus 4", "--gpu h100 --gpus 8"])
def test_v41_flash_fits_because_its_tables_are_in_host_memory(plan, gpus):
    assert "Each host also needs 189 GiB" in plan(v41_flash_config(), f"org/v41 {gpus}")


def test_a_host_with_too_little_memory_for_the_tables_is_refused_before_the_download(tmp_path, monkeypatch):
    (tmp_path / "config.json").write_text(json.dumps(v41_flash_config()))
    monkeypatch.setattr(startup, "total_memory", lambda _: 200 << 30)
    monkeypatch.setattr(checkpoint, "fetch_weights", lambda *_: pytest.fail("it downloaded the weights"))
    settings = WorkerSettings(cluster_secret="x", model=str(tmp_path), device="cpu", host_cache_gb=20)
    version = mock.MagicMock(folder=tmp_path, unchanged=contextlib.nullcontext)
    with pytest.raises(StartupError, match=r"need 188\.8 GiB of host memory, and --host-cache-gb 20 more, but .* 200"):
        startup.build(settings, version, Groups(), "worker", lambda: None)
