"""Flags, variables, and the plan that `baton serve` makes from them."""

import itertools
import os
import socket
import subprocess
import sys

import pytest

from baton_runtime import flags, network
from baton_runtime.errors import StartupError
from baton_runtime.settings.commands import ServeSettings
from baton_server.launcher.plan import make_plan


def baton(*arguments, **env):
    command = [sys.executable, "-m", "baton_server", *arguments]
    return subprocess.run(command, env=os.environ | env, capture_output=True, text=True, timeout=120)


def plan(argv, gpus):
    ports = itertools.count(9000)
    return make_plan(flags.parse(ServeSettings, argv.split()), gpus, lambda _, port: port or next(ports))


@pytest.mark.parametrize(
    ("arguments", "env", "named"),
    [
        (["serf"], {}, "'serf' is not a command"),
        (["serve", "--prot", "1"], {}, "--prot"),
        (["serve", "--port", "70000"], {}, "--port '70000'"),
        (["serve", "--decode", "0"], {}, "--decode"),
        (["serve"], {"BATON_DEVICE": "tpu"}, "BATON_DEVICE 'tpu'"),
        (["serve"], {"BATON_LEASE_SECONDS": "nan"}, "BATON_LEASE_SECONDS"),
        (["serve", "--stuck-seconds", "0.1"], {}, "--stuck-seconds '0.1'"),
        (["serve", "--indexer-logits-mb", "1e300"], {}, "--indexer-logits-mb '1e300'"),
        (["serve", "--api-key", "sécret"], {}, "--api-key: must be printable ASCII"),
        (["router"], {"BATON_CLUSTER_SECRET": ""}, "set BATON_CLUSTER_SECRET"),
        (["router", "--worker", "host:1"], {"BATON_CLUSTER_SECRET": "s"}, "--worker 'host:1'"),
        (["worker", "-tp", "16", "--nnodes", "2"], {"BATON_CLUSTER_SECRET": "s"}, "give -tp 8 -dp 2"),
    ],
)
def test_a_bad_setting_gives_a_one_line_error(arguments, env, named):
    result = baton(*arguments, **env)
    (line,) = result.stderr.splitlines()
    assert result.returncode == 2
    assert named in line


@pytest.mark.parametrize("command", [[], ["chat"]])
def test_help_is_a_command(command):
    result = baton("help", *command)
    assert (result.returncode, result.stdout) == (0, baton(*command, "--help").stdout)
    assert result.stdout.startswith(" ".join(["usage: baton", *command]))


@pytest.mark.parametrize("command", ["serve", "router", "cache"])
def test_a_port_in_use_gives_a_one_line_error(command):
    with socket.create_server(("127.0.0.1", 0)) as taken:
        port = taken.getsockname()[1]
        result = baton(command, "--port", str(port), BATON_CLUSTER_SECRET="s")
    (line,) = result.stderr.splitlines()
    assert f"cannot listen on 127.0.0.1:{port}" in line


def test_the_router_and_the_launcher_import_no_torch():
    code = "import sys, baton_server.launcher.serve, baton_server.router.__main__; sys.exit('torch' in sys.modules)"
    subprocess.run([sys.executable, "-c", code], check=True)


def test_a_flag_wins_over_its_variable(monkeypatch):
    for name, value in {"PORT": "1", "DECODE": "3", "CORS_ORIGIN": "a, b", "REVISION": ""}.items():
        monkeypatch.setenv(f"BATON_{name}", value)
    settings = flags.parse(ServeSettings, ["--port", "2"])
    assert (settings.port, settings.decode, settings.cors_origin) == (2, 3, ["a", "b"])
    assert settings.revision is None


def test_a_child_reads_back_its_settings_and_its_command_line_has_no_secret(monkeypatch):
    monkeypatch.setenv("BATON_HOST", "0.0.0.0")  # the launcher's, which a worker must not inherit
    launch_plan = plan(
        "--api-key hush1 --cluster-secret hush2 --trust-remote-code --model=-odd --tensor-parallel-size 2", 4
    )
    for settings in (launch_plan.router, *launch_plan.workers, *launch_plan.caches):
        argv, env = flags.to_argv(settings), flags.to_env(settings)
        assert "hush" not in str(argv)
        with monkeypatch.context() as child:
            child.setattr(os, "environ", env)
            assert flags.parse(type(settings), argv) == settings
    assert {settings.host for settings in (*launch_plan.workers, *launch_plan.caches)} == {"127.0.0.1"}


@pytest.mark.parametrize(
    ("argv", "gpus", "expected"),  # each worker's role, GPUs, cache, and workers per device
    [
        ("", 0, [("prefill", [], 0, 2), ("decode", [], 0, 2)]),
        ("", 1, [("prefill", [0], 0, 2), ("decode", [0], 0, 2)]),
        ("", 8, [("prefill", [0], 0, 1), ("decode", [1], 1, 1)]),
        ("--colocated 2", 2, [("both", [0], 0, 1), ("both", [1], 1, 1)]),
        ("--colocated 1 --prefill 1", 0, [("prefill", [], 0, 2), ("both", [], 0, 2)]),
        ("--decode 2", 2, [("prefill", [0], 0, 2), ("decode", [1], 1, 1), ("decode", [0], 0, 2)]),
        ("--decode-tensor-parallel-size 2", 3, [("prefill", [0], 0, 1), ("decode", [1, 2], 1, 1)]),
        ("--decode-tensor-parallel-size 2 --num-pages 9", 2, [("prefill", [0], 0, 2), ("decode", [0, 1], 1, 2)]),
        (
            "--prefill-tensor-parallel-size 2 --decode-data-parallel-size 2 --num-pages 9",
            2,
            [("prefill", [0, 1], 0, 2), ("decode", [0], 1, 2), ("decode", [1], 2, 2)],
        ),
        ("-tp 2 --prefill 1", 3, [("prefill", [0, 1], 0, 2), ("decode", [0, 1], 0, 2)]),
        ("-tp 2", 3, [("both", [0, 1], 0, 1)]),
        ("-dp 2", 2, [("both", [0], 0, 1), ("both", [1], 1, 1)]),
        ("-tp 2", 4, [("prefill", [0, 1], 0, 1), ("decode", [2, 3], 1, 1)]),
        ("-tp 2", 0, [("prefill", [], 0, 2), ("decode", [], 0, 2)]),
    ],
)
def test_gpus_are_assigned_in_order_and_shared_when_there_are_too_few(argv, gpus, expected):
    launch_plan = plan(argv, gpus)
    caches = [f"{cache.host}:{cache.port}" for cache in launch_plan.caches]
    assert [(w.role, w.gpus, caches.index(w.cache), w.workers_per_device) for w in launch_plan.workers] == expected


@pytest.mark.parametrize(
    ("argv", "gpus", "arbiters"),  # the index of each worker's arbiter among the caches
    [
        ("", 1, [0, 0]),
        ("", 2, [0, 1]),
        ("--prefill-tensor-parallel-size 2 --decode-data-parallel-size 2 --num-pages 9", 2, [0, 0, 2]),
    ],
)
def test_workers_that_overlap_have_one_gpu_arbiter_even_if_their_caches_differ(argv, gpus, arbiters):
    """Only DP rank 0 talks to the arbiter, for all of its worker's GPUs."""
    launch_plan = plan(argv, gpus)
    caches = [f"{cache.host}:{cache.port}" for cache in launch_plan.caches]
    assert [caches.index(worker.gpu_arbiter or worker.cache) for worker in launch_plan.workers] == arbiters


def test_a_worker_with_more_ranks_than_gpus_is_refused():
    with pytest.raises(StartupError, match="4 ranks needs as many GPUs, and there are 2"):
        plan("--tensor-parallel-size 4", 2)


@pytest.mark.parametrize("argv", ["--decode-tensor-parallel-size 2", "--decode-data-parallel-size 2"])
def test_workers_of_unequal_size_on_one_gpu_must_be_given_the_caches_size(argv):
    with pytest.raises(StartupError, match="their own weights on GPU 0; give --num-pages"):
        plan(argv, 2)


@pytest.mark.skipif(sys.platform != "linux", reason="only Linux keeps the port reserved")
def test_a_reserved_port_is_released_on_systems_where_a_child_could_not_bind_it(monkeypatch):
    with network.reserve("127.0.0.1") as port, socket.socket() as other, pytest.raises(OSError, match="in use"):
        other.bind(("127.0.0.1", port))
    monkeypatch.setattr(sys, "platform", "darwin")
    with network.reserve("127.0.0.1") as port, socket.socket() as child:
        child.bind(("127.0.0.1", port))
