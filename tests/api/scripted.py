"""A worker's HTTP app on a mock engine that follows a script, with helpers that call it as a router would."""

import asyncio
import json
import random

import httpx
import numpy as np

from baton_protocol import chunks
from baton_protocol.cluster import CacheInfo
from baton_runtime.settings.commands import WorkerSettings
from baton_workers.api.app import WorkerApp
from baton_workers.engine.interface import EngineLoad, Logprob, Output, pack_logprobs
from testkit.checkpoints import EOS_ID
from tests.text.folders import VOCAB_SIZE, load

CHAT, COMPLETIONS = "/v1/chat/completions", "/v1/completions"
HELLO = [{"role": "user", "content": "Hello"}]
SECRET = "secret"
MAX_MODEL_LEN = 2048


def logprob_of(token, alternatives):
    return Logprob(-token / 100, [(200 + rank, -1.0 - rank) for rank in range(alternatives)], token + 1)


class ScriptedEngine:
    """Generates `script` and then EOS. With no script, or where a grammar forbids it, samples by seed and position."""

    vocab_size, max_model_len, max_running = VOCAB_SIZE, MAX_MODEL_LEN, 8

    def __init__(self, text):
        self.text = text
        self.backends, self.fingerprint = {}, {"model": "scripted"}
        self.script, self.cached, self.stuck = None, 0, False
        self.refusal = None  # raised by submit
        self.stall_after, self.failure = None, None  # after this many tokens, raise `failure` or hang
        self.jobs, self.streams, self.released = [], [], []

    async def connect(self):
        pass

    def submit(self, jobs):
        if self.refusal:
            raise self.refusal
        self.jobs += jobs
        self.streams.append(ScriptedStream(self, jobs))
        return self.streams[-1]

    def end_leases(self, request_id):
        self.released.append(request_id)

    async def cached_tokens(self, prompt, cache_salt):
        return self.cached

    async def cache_info(self):
        return CacheInfo(**dict.fromkeys(CacheInfo.model_fields, 0) | {"id": "cache", "address": "here"})

    def load(self):
        return EngineLoad(0, 0, self.stuck)

    def run(self, index, job):
        if not job.max_tokens:
            yield Output(index, None, "length", self.cached, None, self._prompt_logprobs(job))
        constraint = job.grammar and self.text.grammars(job.grammar.param).start(job.grammar, job.generated)
        for position in range(len(job.generated), job.max_tokens):
            token = self._sample(job, constraint, position)
            finish = "stop" if token in job.stop_tokens else "length" if position + 1 == job.max_tokens else None
            finish = finish or ("hand_off" if job.hand_off else None)
            logprob = None if job.logprobs is None else logprob_of(token, job.logprobs)
            prompt_logprobs = None if position else self._prompt_logprobs(job)
            lease = f"lease {index}" if finish == "hand_off" else None
            if constraint and not finish:
                constraint.advance(token)
            yield Output(index, token, finish, self.cached, logprob, prompt_logprobs, lease)
            if finish:
                return

    def _prompt_logprobs(self, job):
        if not job.prompt_logprobs:
            return None
        return [pack_logprobs([logprob_of(token, job.logprobs) for token in job.prompt[1:].tolist()])]

    def _sample(self, job, constraint, position):
        mask = constraint and constraint.token_bitmasks([])[0]
        allowed = range(VOCAB_SIZE)
        if mask is not None:
            allowed = np.flatnonzero(np.unpackbits(mask.view(np.uint8), bitorder="little")).tolist()
        if self.script is not None:
            token = self.script[position] if position < len(self.script) else EOS_ID
            if token in allowed:
                return token
        return random.Random(f"{job.sampling.seed} {position}").choice(allowed)


class ScriptedStream:
    """Each read returns up to two tokens per job, so the engine runs ahead of stop strings."""

    def __init__(self, engine, jobs):
        self.engine, self.num_generated, self.stopped, self.closed = engine, 0, [], False
        self.runs = {index: engine.run(index, job) for index, job in enumerate(jobs)}

    async def outputs(self):
        if self.engine.stall_after is not None and self.num_generated >= self.engine.stall_after:
            if self.engine.failure:
                raise self.engine.failure
            await asyncio.Event().wait()
        self.num_generated += 2
        return [output for run in self.runs.values() for _ in range(2) if (output := next(run, None))]

    def stop(self, choice):
        self.stopped.append(choice)
        self.runs.pop(choice)

    def close(self):
        self.closed = True


class ScriptedWorker:
    def __init__(self, folder, role="both", engine_class=ScriptedEngine, **settings):
        self.text = load(folder, **settings)
        self.engine = engine_class(self.text)
        worker_settings = WorkerSettings(cluster_secret=SECRET, served_model_name="tiny", role=role, **settings)
        self.app = WorkerApp(self.engine, self.text, worker_settings, "http://worker").app

    def say(self, text):
        self.engine.script = self.encode(text)

    def encode(self, text):
        return self.text.tokenizer("prompt").encode(text)

    def request(self, method, path, **options):
        async def send():
            headers = {"authorization": f"Bearer {SECRET}", "x-request-id": "r1", "x-baton-created": "1700000000"}
            transport = httpx.ASGITransport(self.app)
            async with httpx.AsyncClient(transport=transport, base_url="http://[::1]", headers=headers) as client:
                return await client.request(method, path, **options)

        return asyncio.run(send())

    def post(self, body, path=None):
        return self.request("POST", path or path_of(body), json=body)

    def whole(self, body, path=None):
        response = self.post(body, path)
        assert response.status_code == 200, response.text
        return response.json()

    def events(self, body, path=None):
        """Return a stream as (id, data) pairs, without the final [DONE]."""
        response = self.post(body | {"stream": True}, path)
        assert response.status_code == 200, response.text
        *framed, done, rest = response.content.split(chunks.EVENT_END)
        assert (done, rest) == (b"data: [DONE]", b"")
        return [(name, json.loads(event.removeprefix(b"data: "))) for name, event in map(chunks.split_id, framed)]

    def prefill_request(self, body, **params):
        params |= {"request_type": "context_only", "disagg_request_id": 7, "return_prompt_token_ids_b64": True}
        return self.whole(body | {"stream": False, "disaggregated_params": params})


def path_of(body):
    return CHAT if "messages" in body else COMPLETIONS


def decode_request(body, prefill, delivered=None):
    """Build the decode request for a prefill response. `delivered` has the tokens already sent for each choice."""
    params = []
    for choice in prefill["choices"]:
        added = {"request_type": "generation_only", "ctx_usage": prefill["usage"]}
        if tokens := delivered and delivered[choice["index"]]:
            added |= {"first_gen_tokens": tokens, "delivered_tokens": len(tokens)}
        params.append(choice["disaggregated_params"] | added)
    rest = {key: value for key, value in body.items() if key not in ("messages", "prompt")}
    ids = {"prompt_token_ids_b64": prefill["prompt_token_ids_b64"]}
    return ids | rest | {"disaggregated_params": params if len(params) > 1 else params[0]}
