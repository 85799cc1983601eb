"""Builds the prefill and decode requests for one client request, and keeps the state that they are built from.

That state is the prefill response and the tokens already streamed, which is enough to resume on any decode worker.
"""

import secrets
from collections import defaultdict
from collections.abc import AsyncIterable, Iterator

import msgspec
import orjson

from baton_protocol import chunks
from baton_protocol.handoff import IDS_FIRST, LINE_END, RequestStats, RequestType, split_ids
from baton_protocol.openai import StreamOptions
from baton_runtime.streaming import Splitter
from baton_server.apis.translation import Json
from baton_server.router.parsed_request import GenerationInfo
from baton_server.router.worker import WorkerClient

_RAW_OBJECT = msgspec.json.Decoder(dict[str, msgspec.Raw])
_RAW_ARRAY = msgspec.json.Decoder(list[msgspec.Raw])


class StreamProgress:
    """Splits a worker's stream into events and records the tokens in their id lines, without parsing their data."""

    def __init__(self) -> None:
        self.tokens: defaultdict[int, list[int]] = defaultdict(list)  # keyed by choice index
        self.events = self.token_count = 0
        # A worker that resumes the stream cannot tell that events without tokens were sent, and repeats them.
        self._ids_without_tokens: set[bytes] = set()
        self.begin_attempt()

    def begin_attempt(self) -> None:
        self.done = False
        self.error: bytes | None = None  # the body of the worker's error event
        self._splitter = Splitter(chunks.EVENT_END)

    def feed(self, data: bytes) -> list[bytes]:
        """Return the complete events that the client has not had yet, without their id lines."""
        events = []
        for framed in self._splitter.feed(data):
            event_id, event = chunks.split_id(framed + chunks.EVENT_END)
            if self.done or self.error is not None:
                break
            if event == chunks.DONE:
                self.done = True
            elif event_id == chunks.ERROR_ID:
                self.error = event.removeprefix(b"data: ")
            elif self._is_new(event_id):
                events.append(event)
        self.events += len(events)
        return events

    def _is_new(self, event_id: bytes) -> bool:
        if event_id and event_id != chunks.USAGE_ID:
            choice, tokens = chunks.read_tokens_id(event_id)
            self.tokens[choice] += tokens
            self.token_count += len(tokens)
            if tokens:
                return True
        repeated = event_id in self._ids_without_tokens
        self._ids_without_tokens.add(event_id)
        return not repeated


class WorkerRequests:
    def __init__(self, fields: bytes, generation: GenerationInfo) -> None:
        self._fields, self._generation = fields, generation
        self.disagg_id = ""  # identifies the latest prefill request and its leases
        self.max_model_len = 0  # Every worker applies this limit, so that they all accept and end the request alike.
        self._prefill_response: Json = {}
        self._ids = b""  # the prompt's token ids in base64, which the router never decodes

    @property
    def prefilled(self) -> bool:
        return bool(self._prefill_response)

    @property
    def ended_in_prefill(self) -> bool:
        return self.prefilled and all(choice["finish_reason"] for choice in self._prefill_response["choices"])

    @property
    def stats(self) -> RequestStats:
        """The token counts and queue time of the prefill request."""
        usage = self._prefill_response["usage"]
        queued = self._prefill_response["choices"][0]["disaggregated_params"].get("queued_seconds")
        return RequestStats.model_validate(usage | usage.get("prompt_tokens_details", {}) | {"queued_seconds": queued})

    def prefill_body(self, *, retried: bool) -> bytes:
        """Build a prefill request. Each call generates a new `disagg_id`."""
        self.disagg_id = secrets.token_hex(16)
        params = self._params("context_only", self.disagg_id, retried)
        params |= {"return_prompt_token_ids_b64": True, "ids_first": True}
        return self._body(self._generation.prompt, params, stream=False)

    async def read_prefill_response(self, worker: WorkerClient, body: AsyncIterable[bytes]) -> None:
        """Parse the response line by line as it arrives. Raises `ApiError` or `WorkerError` if it ends in an error."""
        lines, first_line, choices = Splitter(LINE_END), b"", []
        async for chunk in body:
            for line in lines.feed(chunk):
                if first_line:
                    choices.append(_parse_object(line.removesuffix(b",")))
                else:
                    first_line = line
        ids, rest = split_ids(first_line + lines.rest)
        response = _parse_object(rest)
        if "error" in response or ids is None:
            raise worker.error(400, rest)
        response["choices"] += choices
        self._ids, self._prefill_response = ids, response

    def response_from_prefill(self) -> Iterator[bytes]:
        """Build the client's response when every choice finished at its first token, so that no decode is needed."""
        response = self._prefill_response | {
            "choices": [_public(choice) for choice in self._prefill_response["choices"]]
        }
        generation = self._generation
        if not generation.stream:
            return chunks.response_parts(response)
        options = StreamOptions(
            include_usage=generation.include_usage, continuous_usage_stats=generation.continuous_usage
        )
        return chunks.as_stream(response, options)

    def decode_body(self, progress: StreamProgress, *, retried: bool, only_if_cached: bool) -> bytes:
        """Build a decode request or, if there was no separate prefill, a request for both prefill and decode."""
        delivered = [progress.tokens[choice] for choice in range(self._generation.choices)]
        if self.prefilled:
            return self._after_prefill(delivered, retried)
        params = self._params("context_and_generation", secrets.token_hex(16), retried)
        if progress.events:
            params["resume_tokens"] = delivered
        else:
            params["only_if_cached"] = only_if_cached
        return self._body(self._generation.prompt, params, stream=self._generation.stream)

    def _after_prefill(self, delivered: list[list[int]], retried: bool) -> bytes:
        common = self._params("generation_only", self.disagg_id, retried)
        common["ctx_usage"] = self._prefill_response["usage"]
        per_choice = []
        for choice, tokens in zip(self._prefill_response["choices"], delivered, strict=True):
            params = choice["disaggregated_params"] | common
            if tokens:
                params |= {"first_gen_tokens": tokens, "delivered_tokens": len(tokens)}
            per_choice.append(params)
        ids = b'%b%b"}' % (IDS_FIRST, self._ids)
        return self._body(ids, per_choice[0] if len(per_choice) == 1 else per_choice, stream=self._generation.stream)

    def _params(self, request_type: RequestType, disagg_id: str, retried: bool) -> Json:
        return {
            "request_type": request_type,
            "disagg_request_id": disagg_id,
            "retried": retried,
            "max_model_len": self.max_model_len,
        }

    def _body(self, prompt: bytes, params: Json | list[Json], *, stream: bool) -> bytes:
        return _merged(prompt, self._fields, orjson.dumps({"stream": stream, "disaggregated_params": params}))


def _parse_object(raw: bytes | msgspec.Raw) -> Json:
    """Parse an object of a prefill response. Prompt logprobs can be millions of values, so they stay serialized."""
    fields: Json = {}
    for name, value in _RAW_OBJECT.decode(raw).items():
        if name in ("logprobs", "echo", *chunks.PROMPT_FIELDS):
            fields[name] = orjson.Fragment(bytes(value))
        elif name == "choices":
            fields[name] = [_parse_object(choice) for choice in _RAW_ARRAY.decode(value)]
        elif name == "disaggregated_params":
            fields[name] = _parse_object(value)
        else:
            fields[name] = msgspec.json.decode(value)
    return fields


def _merged(*objects: bytes) -> bytes:
    """Concatenate the fields of serialized JSON objects, none of which may be empty."""
    return b"{%b}" % b",".join(memoryview(each)[1:-1] for each in objects)


def _public(fields: Json) -> Json:
    return {name: value for name, value in fields.items() if name != "disaggregated_params"}
