"""Structured output: llguidance grammars for JSON answers and forced tool calls."""

import functools
from collections.abc import Collection, Iterable, Iterator, Mapping
from typing import Any

import numpy as np
import orjson
from llguidance import LLMatcher, LLTokenizer, TokenizerWrapper
from numpy.typing import NDArray

from baton_protocol.openai import refusal
from baton_workers.engine.interface import GrammarSpec
from baton_workers.text.dialects import CALL, END_CALL, END_THINK
from baton_workers.text.vocabulary import Vocabulary

MAX_SCHEMA_KEYS = 10_000  # in all of a request's enforced schemas; it bounds the time and the depth of compiling
# llguidance recurses along a schema's references, and a stack overflow would end the process. Unused stack is free.
STACK_BYTES = 256 << 20
KEPT_GRAMMARS = 16  # compiled, for a request's other choices and for the next request with the same schema

# Fixed separators: a model that may write any white space can go on doing so for ever.
_JSON_STYLE = {"whitespace_flexible": False, "item_separator": ", ", "key_separator": ": ", "coerce_one_of": True}
_NO_PARAMETERS = {"properties": {}, "additionalProperties": False}
_CHOICES = {"$ref", "anyOf", "oneOf"}
_CONTROL_PREFIX = b"\xff"  # llguidance matches such a token by its id only, never as text
_END_THINK = END_THINK.encode()
_ERROR_CHARS = 300


class Grammar:
    """One choice's place in a grammar, which starts after the reasoning. Once complete, it allows only EOS."""

    def __init__(self, matcher: LLMatcher, pieces: list[bytes], param: str, *, in_reasoning: bool) -> None:
        self._matcher, self._pieces, self._param = matcher, pieces, param
        self._reasoning: bytes | None = b"" if in_reasoning else None  # its last few bytes

    def allowed(self) -> NDArray[np.int32] | None:
        if self._reasoning is not None:
            return None
        mask = bytearray(self._matcher.compute_bitmask())
        self._check()
        return np.frombuffer(mask, dtype=np.int32)

    def advance(self, token: int) -> None:
        if self._reasoning is None:
            self._matcher.consume_token(token)
            self._check()
        else:
            tail = self._reasoning[-len(_END_THINK) :] + self._pieces[token]
            self._reasoning = None if _END_THINK in tail else tail

    def _check(self) -> None:
        if self._matcher.is_error():
            reason = self._matcher.get_error().partition("\n")[0][:_ERROR_CHARS]
            raise refusal(self._param, f"the schema cannot be enforced: {reason}")


class _Spellings:
    """A vocabulary in the form that llguidance's `TokenizerWrapper` reads."""

    def __init__(self, vocabulary: Vocabulary, eos: Collection[int]) -> None:
        self._vocabulary, controls = vocabulary, {*vocabulary.controls.values(), *eos}
        self.tokens = [_CONTROL_PREFIX * (token in controls) + piece for token, piece in enumerate(vocabulary.pieces)]
        self.eos_token_id, self.bos_token_id = min(eos), None
        self.guidance = LLTokenizer(TokenizerWrapper(self), eos_token=sorted(eos), slices=LLTokenizer.json_slices())

    def __call__(self, text: str) -> list[int]:
        """The tokens for text that a grammar forces. They must spell it exactly, which normalizers do not promise."""
        tokens = self._vocabulary.encode(self._vocabulary.escape(text))
        spelled = b"".join(self.tokens[token] for token in tokens if token < len(self.tokens))
        return tokens if spelled == text.encode() else self.guidance.greedy_tokenize(text)


class Grammars:
    """Compiles grammars for one vocabulary. llguidance releases the GIL while it works."""

    def __init__(self, vocabulary: Vocabulary, eos: Collection[int]) -> None:
        self._vocabulary, self._tokenizer = vocabulary, _Spellings(vocabulary, eos).guidance
        self._compiled = functools.lru_cache(KEPT_GRAMMARS)(self._compile)

    def start(self, spec: GrammarSpec, tokens: Iterable[int]) -> Grammar:
        """The grammar once it has taken `tokens`. Needs `STACK_BYTES`."""
        matcher = self._compiled(spec.source, spec.param).deep_copy()
        grammar = Grammar(matcher, self._vocabulary.pieces, spec.param, in_reasoning=spec.in_reasoning)
        for token in tokens:
            grammar.advance(token)
        return grammar

    def describe(self, answer: dict[str, Any] | None, tools: Mapping[str, Any], *, one_call: bool) -> GrammarSpec:
        """Either JSON that fits `answer`, or calls to `tools` in the parser's JSON dialect."""
        rules = [] if answer is None else [f"answer: {_json(answer)}"]
        starts = [] if answer is None else ["answer"]
        if tools:
            starts.append("call" if one_call else r'call ("\n"? call)*')
            names = " | ".join(f"tool{index}" for index in range(len(tools)))
            rules.append(f'call: {self._markup(CALL)} "{{\\"name\\": " ({names}) "}}" {self._markup(END_CALL)}')
        for index, (name, parameters) in enumerate(tools.items()):
            head = _literal(f'"{name}", "arguments": ')
            rules.append(f"tool{index}: {head} arguments{index}")
            rules.append(f"arguments{index}: {_json((parameters or _NO_PARAMETERS) | {'type': 'object'})}")
        lark = "\n".join([f"start: {' | '.join(starts)}", *rules])
        param = "tools" if answer is None else "response_format"
        if (keys := lark.count('":')) > MAX_SCHEMA_KEYS:
            raise refusal(param, f"the schemas to enforce have about {keys} keys, and the limit is {MAX_SCHEMA_KEYS}")
        return GrammarSpec(lark, param)

    def _compile(self, source: str, param: str) -> LLMatcher:
        matcher = LLMatcher(self._tokenizer, source, log_level=0)
        Grammar(matcher, self._vocabulary.pieces, param, in_reasoning=False).allowed()  # some faults show only here
        return matcher

    def _markup(self, text: str) -> str:
        token = self._vocabulary.controls.get(text)
        return _literal(text) if token is None else f"<[{token}]>"


def _literal(text: str) -> str:
    return orjson.dumps(text).decode()


def _json(schema: dict[str, Any]) -> str:
    return "%json " + orjson.dumps(_closed(schema) | {"x-guidance": _JSON_STYLE}).decode()


def _closed(schema: dict[str, Any]) -> dict[str, Any]:
    """A copy whose objects get only the properties that they list, unless they say otherwise.

    JSON Schema allows any others, and a model that may invent them often never stops. A schema that builds an object
    from several parts is left as it is, since no one part lists all of the properties.
    """
    copy = orjson.loads(orjson.dumps(schema))
    nodes = list(_subschemas(copy))
    if any("allOf" in node or (node.keys() & _CHOICES and node.keys() & {"properties", "required"}) for node in nodes):
        return schema
    for node in nodes:
        listed, required = node.get("properties"), node.get("required", [])
        wants_more = "minProperties" in node or not isinstance(required, list)
        if listed and isinstance(listed, dict) and not wants_more and all(str(name) in listed for name in required):
            node.setdefault("additionalProperties", False)
    return copy


def _subschemas(schema: Any) -> Iterator[dict[str, Any]]:
    if isinstance(schema, list):
        for member in schema:
            yield from _subschemas(member)
    elif isinstance(schema, dict):
        yield schema
        for keyword, value in schema.items():
            if keyword in ("properties", "patternProperties", "$defs", "definitions") and isinstance(value, dict):
                yield from _subschemas(list(value.values()))
            elif keyword in ("items", "prefixItems", "additionalProperties", *_CHOICES):
                yield from _subschemas(value)
