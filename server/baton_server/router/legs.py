"""What each leg of one request sends, and what the context leg leaves for the next."""

import secrets
from typing import Any

import orjson

from baton_protocol import chunks
from baton_protocol.handoff import HANDOFF_FIELDS, RequestType, split_ids
from baton_protocol.openai import ChatRequest, CompletionRequest
from baton_server.router.transcript import Transcript
from baton_server.router.worker import Worker

Json = dict[str, Any]


class Legs:
    def __init__(self, body: Json, request: ChatRequest | CompletionRequest) -> None:
        self._request = request
        self._body = body | {"seed": secrets.randbits(63) if request.seed is None else request.seed}
        self.prompt_field = "messages" if isinstance(request, ChatRequest) else "prompt"
        self._choices = request.n * (1 if isinstance(request, ChatRequest) else len(request.prompts))
        self.disagg_id = ""  # of the latest context leg
        self._context: Json = {}  # the prefill worker's reply
        self._ids = b""  # its base64, which is never parsed

    @property
    def prefilled(self) -> bool:
        return bool(self._context)

    @property
    def ended_in_prefill(self) -> bool:
        return self.prefilled and all(choice["finish_reason"] for choice in self._context["choices"])

    def context_body(self, *, retried: bool) -> Json:
        """Each call makes a new `disagg_id`."""
        self.disagg_id = secrets.token_hex(16)
        params = _params("context_only", self.disagg_id, retried)
        params |= {"return_prompt_token_ids_b64": True, "ids_first": True}
        return self._body | {"stream": False, "disaggregated_params": params}

    def take_context(self, worker: Worker, raw: bytes) -> None:
        """Raises what an error in place of the choices means."""
        ids, rest = split_ids(raw)
        reply = orjson.loads(rest)
        if "error" in reply or ids is None:
            raise worker.error(400, rest)
        self._ids, self._context = ids, reply

    def answer_from_prefill(self) -> bytes:
        """The answer to a request whose first tokens ended it."""
        response = _public(self._context) | {"choices": [_public(choice) for choice in self._context["choices"]]}
        if self._request.stream:
            return b"".join(chunks.as_stream(response, self._request))
        return orjson.dumps(response)

    def generation_body(self, transcript: Transcript, *, retried: bool, only_if_cached: bool) -> Json:
        delivered = [transcript.tokens[choice] for choice in range(self._choices)]
        if self.prefilled:
            return self._after_prefill(delivered, retried)
        params = _params("context_and_generation", secrets.token_hex(16), retried)
        if transcript.events:
            params["resume_tokens"] = delivered
        else:
            params["only_if_cached"] = only_if_cached
        return self._body | {"disaggregated_params": params}

    def _after_prefill(self, delivered: list[list[int]], retried: bool) -> Json:
        common = _params("generation_only", self.disagg_id, retried) | {"ctx_usage": self._context["usage"]}
        each = []
        for choice, tokens in zip(self._context["choices"], delivered, strict=True):
            params = choice["disaggregated_params"] | common
            if tokens:
                params |= {"first_gen_tokens": tokens, "delivered_tokens": len(tokens)}
            each.append(params)
        return {
            "prompt_token_ids_b64": orjson.Fragment(b'"%b"' % self._ids),
            **{name: value for name, value in self._body.items() if name != self.prompt_field},
            "disaggregated_params": each[0] if len(each) == 1 else each,
        }


def _params(request_type: RequestType, disagg_id: str, retried: bool) -> Json:
    return {"request_type": request_type, "disagg_request_id": disagg_id, "retried": retried}


def _public(fields: Json) -> Json:
    return {name: value for name, value in fields.items() if name not in HANDOFF_FIELDS}
