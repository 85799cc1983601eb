"""A colocated worker that runs a decode step after every layer of a prefill, with the real model and cache."""

from dataclasses import replace
from unittest import mock

import pytest

from baton_workers.engine.interface import Job, SamplingParams, unpack_logprobs
from testkit.checkpoints import make_checkpoint
from testkit.drafters import make_mtp_checkpoint
from testkit.dspark import make_dspark_checkpoint
from testkit.engine import local_engine
from tests.engine.simulation import AllDrafts
from tests.runner.test_drafts import EXACT, devices, edge_case_jobs, prompt, speculating, tokens_of

FLAGS = EXACT | {"num_pages": 64, "max_num_batched_tokens": 400, "max_num_seqs": 9}


def run(engine):
    """Start long prompts while other sequences decode. Returns the outputs, and how many steps ran within others."""
    runner, finished, num_between = engine.rank.runner, True, 0
    launch, run_layer = runner.launch, runner.run_layer

    def counting_launch(plan):
        nonlocal num_between
        num_between += not finished
        launch(plan)

    def tracking_run_layer():
        nonlocal finished
        finished = run_layer()
        return finished

    jobs = [replace(job, max_tokens=min(job.max_tokens, 30)) for job in edge_case_jobs()[:5]]
    with mock.patch.multiple(runner, launch=counting_launch, run_layer=tracking_run_layer):
        early = engine.submit(jobs)
        while not all(engine.outputs[number] for number in early):
            engine.step()
        # The others may all finish while a busy machine compiles the grammar, so this one is there to keep decoding.
        (endless,) = engine.submit([Job("endless", prompt(5), 1500, SamplingParams(seed=8))])
        while not engine.outputs[endless]:
            engine.step()
        sampling = SamplingParams(seed=7)
        late = [Job("two chunks", prompt(600, 1), 8, sampling), replace(jobs[4], prompt=prompt(150, 2))]
        late.append(Job("scored", prompt(140, 3), 8, sampling, logprobs=1, prompt_logprobs=True))
        outputs = engine.run(late)
        engine.abort(endless)
        while not all(engine.outputs[number][-1].finish for number in early):
            engine.step()
    return [*outputs, *(engine.outputs[number] for number in early)], num_between


@devices
@pytest.mark.parametrize(("kind", "drafter"), [("v32", "mtp"), ("v4", "ngram"), ("v41", "dspark"), ("glm52", None)])
def test_time_slicing_changes_no_token(tmp_path, monkeypatch, kind, drafter, device):
    monkeypatch.setattr("baton_workers.rank.DraftController", AllDrafts)
    folder = {"mtp": make_mtp_checkpoint, "dspark": make_dspark_checkpoint}.get(drafter, make_checkpoint)(
        kind, tmp_path
    )
    flags = FLAGS | {"speculative_config": drafter and speculating(drafter)}
    with local_engine(folder, device="cpu", **flags) as engine:
        expected, num_between = run(engine)
        assert num_between == 0, "the CPU does not slice unless it is given a target"
    with local_engine(folder, device=device, target_itl_ms=0.001, **flags) as engine:
        outputs, num_between = run(engine)
        assert num_between >= 2 * (engine.rank.model.num_layers - 1)
        assert bool(engine.draft_tokens) == bool(drafter)
    assert list(map(tokens_of, outputs)) == list(map(tokens_of, expected))
    if device == "cpu":
        # They are packed by chunk, and the chunks depend on when the cache replies.
        ours, theirs = (list(unpack_logprobs(each[2][0].prompt_logprobs)) for each in (outputs, expected))
        assert len(ours) == 139
        assert ours == theirs
