"""One choice of an answer: each token in, one chunk out.

A choice's state is a pure function of its request and its tokens. That is how another worker takes it over, after
the handoff or after a failure: it replays the tokens.
"""

from abc import ABC, abstractmethod
from bisect import bisect_left
from collections.abc import Collection, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

from baton_protocol.handoff import Echo
from baton_workers.api.logprobs import chat_logprobs, completion_logprobs
from baton_workers.api.prompts import Prompt
from baton_workers.engine.interface import Logprob
from baton_workers.text.detokenizer import Detokenizer
from baton_workers.text.parser import Parser

Json = dict[str, Any]


@dataclass(frozen=True)
class Rules:
    """How tokens become text, and when they end it."""

    pieces: Sequence[bytes]
    hidden: Collection[int]
    stops: Sequence[str]
    stop_tokens: frozenset[int]
    keep_stop: bool
    min_tokens: int
    max_tokens: int
    return_token_ids: bool


class Piece(NamedTuple):
    """What one token adds to an answer."""

    token: int | None
    chunk: Json  # a member of `choices`
    reasoning_tokens: int  # how many it showed to be reasoning: itself, and any whose text was held back


class Choice(ABC):
    echo: Echo | None = None
    reasoning_tokens = 0

    def __init__(self, index: int, prompt: Prompt, rules: Rules) -> None:
        self.index, self.prompt, self.rules = index, prompt, rules
        self.tokens: list[int] = []
        self.finish: str | None = None
        self._detokenizer = Detokenizer(rules.pieces, rules.hidden, rules.stops, rules.keep_stop)

    def take(self, token: int | None, logprob: Logprob | None = None) -> Piece:
        """None stands for the whole of an empty answer."""
        rules, detokenizer = self.rules, self._detokenizer
        offset, reasoned = detokenizer.length, self.reasoning_tokens
        if token is not None:
            self.tokens.append(token)
        if token in rules.stop_tokens:
            self.finish = "stop"
        elif len(self.tokens) >= rules.max_tokens:
            self.finish = "length"
        shown = None if self.finish == "stop" and not rules.keep_stop else token
        text = detokenizer.add(shown, last=self.finish is not None, may_stop=len(self.tokens) >= rules.min_tokens)
        if detokenizer.stopped:
            self.finish = "stop"
        chunk = self._chunk(text, token, logprob, offset)
        chunk["finish_reason"] = self.finish
        if rules.return_token_ids:
            chunk["token_ids"] = [] if token is None else [token]
        return Piece(token, chunk, self.reasoning_tokens - reasoned)

    @abstractmethod
    def _chunk(self, text: str, token: int | None, logprob: Logprob | None, offset: int) -> Json: ...


class CompletionChoice(Choice):
    def _chunk(self, text: str, token: int | None, logprob: Logprob | None, offset: int) -> Json:
        chunk: Json = {"index": self.index, "text": text, "logprobs": None}
        if logprob and token is not None:
            offset += len(self.echo.text) if self.echo else 0
            chunk["logprobs"] = completion_logprobs(self.rules.pieces, [token], [logprob], [offset])
        if self.echo and len(self.tokens) <= 1:
            return merge(merge({}, dict(self.echo)), chunk)
        return chunk


class ChatChoice(Choice):
    def __init__(self, index: int, prompt: Prompt, rules: Rules, parser: Parser | None, answer_id: str) -> None:
        super().__init__(index, prompt, rules)
        self._parser, self._answer_id, self._calls = parser, answer_id, 0
        self._offsets: list[int] = []  # where each token's text starts

    def _chunk(self, text: str, token: int | None, logprob: Logprob | None, offset: int) -> Json:
        # The role goes with the first token: load generators take any chunk for a token.
        delta: Json = {"role": "assistant"} if len(self.tokens) == 1 else {}
        if self._parser:
            self._parse(self._parser, text, delta)
            self._offsets.append(offset)
            self.reasoning_tokens = bisect_left(self._offsets, self._parser.reasoning_end)
        else:
            delta["content"] = text
        logprobs = chat_logprobs(self.rules.pieces, token, logprob) if logprob and token is not None else None
        return {"index": self.index, "delta": delta, "logprobs": logprobs}

    def _parse(self, parser: Parser, text: str, delta: Json) -> None:
        for kind, found in parser.feed(text, last=self.finish is not None):
            if kind == "content":
                merge(delta, {"content": found})
            elif kind == "reasoning":
                merge(delta, {"reasoning_content": found, "reasoning": found})
            elif kind == "call":
                call = {"index": self._calls, "id": f"call_{self._answer_id}_{self.index}_{self._calls}"}
                merge(
                    delta, {"tool_calls": [call | {"type": "function", "function": {"name": found, "arguments": ""}}]}
                )
                self._calls += 1
            else:
                merge(delta, {"tool_calls": [{"index": self._calls - 1, "function": {"arguments": found}}]})
        if parser.complete or (self._calls and self.finish == "stop"):
            self.finish = "tool_calls"
        elif self.finish and not self._calls:
            delta.setdefault("content", "")


def merge(whole: Json, chunk: Json) -> Json:
    """Add a chunk to `whole` as a streaming client would. Whole answers are made so, and cannot differ from streams."""
    for key, value in chunk.items():
        if key == "tool_calls":
            calls = whole.setdefault(key, [])
            for call in value:
                if not calls or calls[-1]["index"] != call["index"]:
                    calls.append({})
                merge(calls[-1], call)
        elif isinstance(value, dict):
            whole[key] = merge(whole.get(key) or {}, value)
        elif whole.get(key) is None:
            whole[key] = value.copy() if isinstance(value, list) else value
        elif isinstance(value, str | list):
            whole[key] += value
    return whole


def echo_of(prompt: Prompt, rules: Rules, logprobs: list[Logprob] | None = None) -> Echo:
    tokens = prompt.ids.tolist()
    detokenizer = Detokenizer(rules.pieces, rules.hidden if prompt.text is None else ())
    offsets, texts = [], []
    for token in tokens:
        offsets.append(detokenizer.length)
        texts.append(detokenizer.add(token))
    texts.append(detokenizer.add(None, last=True))
    text = "".join(texts) if prompt.text is None else prompt.text
    if logprobs is None:
        return Echo(text=text)
    added = max(0, detokenizer.length - len(text))  # what the tokenizer put in front, such as BOS
    offsets = [max(0, offset - added) for offset in offsets]
    return Echo(text=text, logprobs=completion_logprobs(rules.pieces, tokens, [None, *logprobs], offsets))
