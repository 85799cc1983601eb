import json
import random
from unittest import mock

import pytest
from aiohttp import web

from baton_runtime import network
from baton_runtime.errors import StartupError
from baton_server.tools.bench.client import StreamChunk
from baton_server.tools.bench.command import main
from baton_server.tools.bench.load import RequestTiming
from baton_server.tools.bench.plot import plot_runs
from baton_server.tools.bench.results import BenchRun, SloSettings, summarize
from baton_server.tools.bench.workload import Workload
from tests.ops.scripted import KEY, default_events


def bench(server, path, *flags):
    main(["--url", server.url + "/v1/", "--json", str(path), "--prompt-tokens", "20", *flags])
    return json.loads(path.read_text())


def test_metrics_match_values_computed_by_hand():
    timings = [
        RequestTiming(start=0, end=1, token_times=[0.1, 0.2, 0.3], output_tokens=3),
        RequestTiming(start=0, end=2, token_times=[0.9, 1.0, 1.1], output_tokens=3),  # misses the TTFT goal
        RequestTiming(start=1, end=3, token_times=[1.2, 2.2], output_tokens=2),  # misses the ITL goal
        RequestTiming(start=1, end=3, token_times=[1.3, 1.7], output_tokens=5),  # meets both: 4 tokens in 1 event
        RequestTiming(start=2, end=4, token_times=[2.0, 3.9], output_tokens=2, error="lost"),
    ]
    point = summarize("load", timings, SloSettings(ttft_goal_ms=500, itl_goal_ms=150))
    assert (point.completed, point.failed, point.errors, point.seconds) == (4, 1, {"lost": 1}, 4)
    assert (point.ttft_p50_ms, point.ttft_p99_ms) == pytest.approx((250, 882))
    assert (point.itl_p50_ms, point.itl_p99_ms) == pytest.approx((100, 970))
    assert (point.requests_per_second, point.good_requests_per_second) == (1, 0.5)
    assert point.output_tokens_per_second == 13 / 4


@pytest.mark.parametrize("endpoint", ["chat", "completions"])
def test_a_sweep_reaches_its_concurrency_and_never_repeats_a_prompt(scripted, tmp_path, capsys, endpoint):
    scripted.wait_for_open = 3
    flags = ["--endpoint", endpoint, "--requests", "7", "--concurrency", "3,2", "--api-key", KEY]
    run = bench(scripted, tmp_path / "run.json", *flags)
    assert scripted.most_open == 3
    assert len({str(body.get("messages") or body["prompt"]) for body in scripted.bodies}) == 1 + 7 + 7
    counts = [(p["load"], p["completed"], p["prompt_tokens"], p["cached_tokens"]) for p in run["points"]]
    assert counts == [("3 at once", 7, 70, 28), ("2 at once", 7, 70, 28)]
    assert KEY not in json.dumps(run)
    assert "Goodput" in capsys.readouterr().out


def test_poisson_arrivals_do_not_wait_for_responses(scripted, tmp_path):
    scripted.wait_for_open = 12
    run = bench(scripted, tmp_path / "run.json", "--requests", "12", "--rate", "200")
    assert (run["points"][0]["completed"], scripted.most_open) == (12, 12)


def test_the_role_and_the_finish_reason_are_not_tokens(scripted, tmp_path):
    scripted.script = lambda body: default_events(body)[:-1]  # no usage to correct the count
    (point,) = bench(scripted, tmp_path / "run.json", "--requests", "2")["points"]
    assert point["output_tokens_per_second"] * point["seconds"] == pytest.approx(2 * 3)


def test_a_saved_seed_repeats_the_prompts_and_a_strict_server_gets_only_standard_fields(scripted, tmp_path):
    flags = ["--requests", "2", "--concurrency", "1", "--no-ignore-eos"]
    seed = bench(scripted, tmp_path / "run.json", *flags)["settings"]["seed"]
    bench(scripted, tmp_path / "run.json", *flags, "--seed", str(seed))
    assert scripted.bodies[:3] == scripted.bodies[3:]
    assert set(scripted.bodies[0]) == {"model", "messages", "stream", "stream_options", "max_tokens", "temperature"}


@pytest.mark.parametrize(
    "form", ["--endpoint chat", "--endpoint completions", "--endpoint completions --vocab-size 999"]
)
def test_each_turn_of_an_agent_extends_its_history_which_is_sent_first_and_not_timed(scripted, tmp_path, form):
    flags = f"--workload agent --history-tokens 50 --output-tokens 8 --concurrency 2 --requests 5 {form}"
    (point,) = bench(scripted, tmp_path / "run.json", *flags.split())["points"]

    def tokens(body):
        if messages := body.get("messages"):
            assert [message["role"] for message in messages] == ["user", *["assistant", "user"] * (len(messages) // 2)]
            return [word for message in messages for word in message["content"].split()]
        return body["prompt"].split() if isinstance(body["prompt"], str) else body["prompt"]

    agents, turns = [[tokens(body)] for body in scripted.bodies[1:3]], scripted.bodies[3:]
    for prompt in map(tokens, turns):
        (agent,) = [agent for agent in agents if agent[-1] == prompt[:-20]]
        agent.append(prompt)
    assert [list(map(len, agent)) for agent in agents] == [[50, 70, 90, 110], [50, 70, 90]]
    assert point["completed"] == 5
    assert all(4 <= body["max_tokens"] <= 12 for body in turns)


def prompts(count, **options):
    workload = Workload(endpoint="completions", vocab_size=1000, prompt_tokens=5, **options)
    return [tuple(body["prompt"]) for body in workload.bodies(random.Random(0), count)]


def test_mixed_and_shared_prefix_workloads_have_the_requested_lengths():
    assert [len(p) for p in prompts(8, workload="mixed", long_tokens=50, long_every=4)] == [5, 5, 50, 5] * 2
    shared = prompts(40, workload="shared-prefix", prefix_tokens=30, prefixes=3)
    assert (len({p[:30] for p in shared}), len({p[30:] for p in shared}), {len(p) for p in shared}) == (3, 40, {35})


@pytest.mark.parametrize(
    ("respond", "reason"),
    [
        (lambda events: web.json_response({"error": {"message": "busy"}}, status=429), "429: busy"),
        (lambda events: web.Response(text="<h1>Bad\ngateway</h1>", status=502), "502: <h1>Bad gateway"),
        (lambda events: [*events[:2], {"error": {"message": "it died"}}], "it died"),
        (lambda events: events[:2], "ended before"),
        (lambda events: [[1, 2]], "not in OpenAI's format"),
    ],
)
def test_failures_are_counted_and_named_and_the_run_is_still_saved(scripted, tmp_path, respond, reason):
    scripted.script = lambda body: respond(default_events(body)) if len(scripted.bodies) == 3 else default_events(body)
    with pytest.raises(SystemExit, match=f"1 failed: .*{reason}"):
        bench(scripted, tmp_path / "run.json", "--requests", "4")
    (point,) = json.loads((tmp_path / "run.json").read_text())["points"]
    assert (point["completed"], point["failed"]) == (3, 1)


def test_saved_runs_are_plotted_together_without_a_server(scripted, tmp_path):
    labels, paths = ["_first", r"$\nothing$"], [tmp_path / "a.json", tmp_path / "b.json"]
    runs = [
        BenchRun(**bench(scripted, path, "--requests", "2", "--concurrency", "1,2", "--label", label))
        for label, path in zip(labels, paths, strict=True)
    ]
    num_requests = len(scripted.bodies)
    main(["--requests", "0", "--overlay", str(paths[0]), "--overlay", str(paths[1]), "--plot", f"{tmp_path}/p.png"])
    assert (tmp_path / "p.png").read_bytes().startswith(b"\x89PNG") and len(scripted.bodies) == num_requests
    axes = plot_runs(runs).axes[0]
    assert [text.get_text() for text in axes.get_legend().get_texts()] == labels
    assert axes.lines[1].get_xydata().tolist() == [[p.output_tokens_per_second, p.itl_p99_ms] for p in runs[1].points]


@pytest.mark.parametrize(
    ("flags", "reason"),
    [
        ("--concurrency 0", "--concurrency"),
        ("--rate nan", "--rate"),
        ("--rate 1 --concurrency 1", "not both"),
        ("--workload agent --rate 1", "takes no --rate"),
        ("--workload agent --requests 3 --concurrency 2,4", "one per agent"),
        ("--url localhost", "--url"),
        ("--vocab-size 100", "--endpoint completions"),
        ("--json missing/run.json", "cannot write"),
        ("--plot plot.txt", "--plot must end in"),
        ("--requests 0", "--overlay"),
        ("--plot p.png --overlay missing.json", "missing.json"),
        ("--plot p.png --overlay other.json", "not a run"),
        ("--api-key wrong", "401: wrong key"),
    ],
)
def test_bad_input_is_refused_before_any_load(scripted, tmp_path, monkeypatch, flags, reason):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "other.json").write_text("{}")
    with pytest.raises(StartupError, match=reason):
        main(["--url", scripted.url, *flags.split()])
    assert not scripted.bodies


def test_an_unreachable_server_is_a_startup_error():
    with network.bind("127.0.0.1", 0) as reserved, pytest.raises(StartupError, match="cannot list the models at"):
        main(["--url", network.http_url(*reserved.getsockname())])


def test_tpot_covers_the_last_tokens_even_if_they_have_no_text():
    timing = RequestTiming()
    chunks = [StreamChunk("a", "", 1, None, None)] * 2 + [StreamChunk("", "", 0, "length", {"completion_tokens": 11})]
    with mock.patch("time.perf_counter", side_effect=[1, 2, 11]):
        for chunk in chunks:
            timing.add(chunk)
    assert timing.tpot_seconds == 1
