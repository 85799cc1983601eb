import json
import sys

import numpy as np
import psutil
import pytest
import torch
import transformers
from safetensors.torch import load_file
from tokenizers import Tokenizer

from baton_runtime.errors import StartupError
from baton_server.tools.bench.load import RequestTiming
from baton_workers.engine.interface import Job, SamplingParams
from benchmarks import whole_server
from benchmarks.roofline import record_routed_experts
from benchmarks.service.timings import ServerBenchmark, Shapes, middle_itl_ms
from testkit import shard, v4_shard
from testkit.cluster import Cluster
from testkit.engine import local_engine

SMALL = ["--vocab-size=1024", "--context=70", "--answer=8", "--streams=1,2", "--batch=2", "--prompts=16,80"]
SMALL += ["--mixed-short=2", "--mixed-long=40", "--scored=60", "--long-context=128", "--long-streams=2"]
SMALL += ["--agents=2", "--agent-history=70", "--agent-turns=2", "--agent-input=30", "--agent-output=6"]
ON_THE_CPU = ["--device", "cpu", "--num-pages", "64", "--max-model-len", "256"]


def build(name, folder):
    whole_server.main(["build", "--folder", str(folder), "--share", name, "--layers", "2", "--tiny"])
    return folder


def transformers_logprobs(folder, prompt):
    """Score the prompt with transformers.

    Loading also checks that the files have exactly the tensors and shapes that transformers expects.
    """
    tensors = {name: tensor for file in folder.glob("*.safetensors") for name, tensor in load_file(file).items()}
    for name in [name for name in tensors if name.endswith("_scale_inv")]:
        scales, weight = tensors.pop(name), name.removesuffix("_scale_inv")
        rows, columns = tensors[weight].shape
        spread = scales.repeat_interleave(shard.BLOCK, 0).repeat_interleave(shard.BLOCK, 1)
        tensors[weight] = tensors[weight].float() * spread[:rows, :columns]
    config = transformers.AutoConfig.from_pretrained(folder)
    del config.quantization_config
    model, report = getattr(transformers, config.architectures[0]).from_pretrained(
        None, config=config, state_dict=tensors, dtype=torch.float32, use_kernels=False, output_loading_info=True
    )
    assert not any(report.values()), report
    with torch.no_grad():
        logits = model(torch.tensor([prompt]), use_cache=False).logits[0]
    return logits.log_softmax(-1)[range(len(prompt) - 1), prompt[1:]]


def assert_scored_as_transformers_does(folder, figures):
    prompt = ServerBenchmark(None, Shapes(vocab_size=1024)).prompt("scored", 60)
    apart = torch.tensor(figures["logprobs_60"]) - transformers_logprobs(folder, prompt)
    assert apart.abs().mean() < 0.1  # the KV cache is fp8; the logits have a standard deviation of 2


def test_a_command_is_started_timed_in_every_section_and_stopped(tmp_path):
    folder, saved = build("v32", tmp_path / "shard"), tmp_path / "baton.json"
    serve = [sys.executable, "-m", "baton_server", "serve", "--model", str(folder), "--colocated", "1", *ON_THE_CPU]
    before = set(psutil.Process().children(recursive=True))
    whole_server.main(["time", "--json", str(saved), *SMALL, "--", *serve, "--port={port}"])
    assert set(psutil.Process().children(recursive=True)) <= before
    figures = json.loads(saved.read_text())
    times = ["ready_seconds", "step_ms_1", "step_ms_2", "step_ms_2_at_128", "first_token_ms_16", "first_token_ms_80"]
    times += ["step_ms_2_top_p", "step_ms_2_penalties", "step_ms_2_json_schema"]
    times += ["first_token_ms_8_after_70", "first_token_ms_30_after_70"]
    assert all(figures[name] > 0 for name in times)
    loads = ["70_in_8_out_x2", "mixed_x1", "agents_ids_x2", "agents_text_x2"]
    assert all(figures[name]["output_tokens_per_second"] > 0 for name in loads)
    assert "Baton serves" in saved.with_suffix(".log").read_text()
    assert_scored_as_transformers_does(folder, figures)


def test_a_url_is_timed_in_the_chosen_sections_and_a_failed_one_loses_only_its_own_figures(tmp_path):
    folder, saved = build("glm52", tmp_path / "shard"), tmp_path / "baton.json"
    with Cluster() as cluster:
        worker = cluster.worker("both", "--model", folder, "--served-model-name", "m", *ON_THE_CPU).wait_ready()
        server = ["--url", worker.url, f"--api-key={cluster.secret}", "--model", "m"]
        with pytest.raises(SystemExit, match=r"first-token failed: .*400"):
            sections = ["--only", "first-token,logprobs", "--prompts", "300"]
            whole_server.main(["time", "--json", str(saved), *server, *SMALL, *sections])
    figures = json.loads(saved.read_text())
    assert figures.keys() == {"settings", "errors", "first_token_ms_16", "first_token_ms_80", "logprobs_60"}
    assert_scored_as_transformers_does(folder, figures)


@pytest.mark.parametrize(
    ("command", "message"),
    [(["serve"], "needs {port}"), ([sys.executable, "-c", "exit({port} > 0)"], "ended before it was ready")],
)
def test_a_command_that_cannot_serve_is_refused(tmp_path, command, message):
    with pytest.raises(StartupError, match=message):
        whole_server.main(["time", "--json", str(tmp_path / "result.json"), "--", *command])


def test_the_itl_is_taken_from_the_middle_of_the_output():
    slow_ends = RequestTiming(token_times=[0, 5, 10, 10.002, 10.004, 10.006, 10.008, 20])
    assert middle_itl_ms([slow_ends], tokens=8) == pytest.approx(2)


def test_the_tokenizer_fills_the_vocabulary_and_round_trips_any_text(tmp_path):
    tokenizer = Tokenizer.from_file(str(build("v32", tmp_path) / "tokenizer.json"))
    text = '{"runner": "José 語", "laps": 12}\n'
    assert tokenizer.get_vocab_size() == shard.TINY["vocab_size"]
    assert tokenizer.decode(tokenizer.encode(text).ids) == text


@pytest.mark.parametrize("name", ["v4", "v41"])
def test_a_flash_shard_loads_and_routes_to_every_expert(tmp_path, name):
    whole_server.main(["build", "--folder", str(tmp_path), "--share", name, "--layers", "4", "--tiny"])
    with local_engine(tmp_path, device="cpu", num_pages=64, max_model_len=512) as engine:
        prompt = np.array(ServerBenchmark(None, Shapes(vocab_size=1024)).prompt("routed", 250), np.int32)
        with record_routed_experts(engine.rank.model) as chosen:
            engine.run([Job("", prompt, 1, SamplingParams(), prompt_logprobs=True)])  # so that all run the last layer
    assert len(chosen) >= 4
    for ids in chosen:
        counts = ids.flatten().bincount(minlength=v4_shard.TINY["n_routed_experts"])
        assert counts.max() < 3 * counts.min()


def test_two_results_are_compared_and_plotted(tmp_path, capsys):
    ours = {"step_ms_1": 2, "mixed_x16": {"output_tokens_per_second": 300}, "logprobs_4": [-1, -2, -3]}
    theirs = {"step_ms_1": 5, "mixed_x16": {"output_tokens_per_second": 400}, "logprobs_4": [-1, -2.3, -3]}
    paths = [tmp_path / "ours.json", tmp_path / "theirs.json"]
    paths[0].write_text(json.dumps(ours | {"first_token_ms_128": 17}))
    paths[1].write_text(json.dumps(theirs | {"errors": {"first-token": "refused"}}))
    whole_server.main(["compare", *(f"--results={path}" for path in paths), "--plot", str(tmp_path / "plot.svg")])
    lines = [" ".join(line.split()) for line in capsys.readouterr().out.splitlines()]
    assert lines[1:4] == [
        "step_ms_1 2.00 5.00 2.50",
        "mixed_x16 output_tokens_per_second 300.00 400.00 0.75",
        "first_token_ms_128 17.00 - -",
    ]
    assert "apart by 0.1000 nats on average" in lines[4] and "0.3000 at most" in lines[4]
    assert lines[5] == "theirs failed in first-token: refused"
    assert "theirs" in (tmp_path / "plot.svg").read_text()
