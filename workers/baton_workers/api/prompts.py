"""Converts a request's messages, text, token ids or handed-off base64 ids into validated prompt token ids."""

from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from baton_protocol import token_ids
from baton_protocol.errors import ApiError, invalid_field
from baton_protocol.handoff import Handoff
from baton_protocol.openai import ChatRequest, CompletionRequest, GenerationOptions, TokenizeRequest
from baton_workers.text.model_text import ModelText
from baton_workers.text.token_cache import TooMuchNewText
from baton_workers.text.windowed_encoder import TooManyTokens

MAX_TOKENIZE_TOKENS = 1 << 20  # /tokenize must be able to measure a prompt that is too long for the model


@dataclass(frozen=True)
class Prompt:
    ids: NDArray[np.int32]
    text: str | None = None  # a completion's prompt text, exactly as the client sent it
    in_reasoning: bool = False  # the prompt ends inside an open reasoning block


@dataclass(frozen=True)
class PromptEncoder:
    """`chat` and `completion` raise `TooMuchNewText` rather than tokenize more than `max_new_chars` characters."""

    text: ModelText
    max_model_len: int

    def chat(self, request: ChatRequest, max_new_chars: int) -> list[Prompt]:
        rendered = self.text.chat().render(request.messages, request, include_tools=request.tool_choice != "none")
        ids = self._encode(rendered.text, request, "messages", max_new_chars, add_special_tokens=False)
        return [Prompt(self._validate(ids, request, "messages"), in_reasoning=rendered.in_reasoning)]

    def completion(self, request: CompletionRequest, max_new_chars: int) -> list[Prompt]:
        prompts = []
        if len(request.prompts) > 1:  # a batch counts as all new, so that no prompt of it is tokenized in vain
            chars = sum(len(prompt) for prompt in request.prompts if isinstance(prompt, str))
            if chars > max_new_chars:
                raise TooMuchNewText(chars)
        for prompt in request.prompts:
            if isinstance(prompt, str):
                ids = self._encode(
                    prompt, request, "prompt", max_new_chars, add_special_tokens=request.add_special_tokens
                )
                prompts.append(Prompt(self._validate(ids, request, "prompt"), prompt))
            else:
                prompts.append(Prompt(self._validate(prompt, request, "prompt")))
        return prompts

    def from_handoff(self, handoff: Handoff, request: GenerationOptions) -> list[Prompt]:
        """The prompts of a decode request, or a client's one prompt of token ids, which the router has encoded."""
        if handoff.prompt_token_ids_b64 is not None:
            ids, param = token_ids.decode_ids(handoff.prompt_token_ids_b64), token_ids.FIELD
        elif handoff.prompt_token_ids is not None:
            ids, param = np.array(handoff.prompt_token_ids, dtype=np.int32), "prompt_token_ids"
        else:
            raise invalid_field(token_ids.FIELD, "a decode request needs the prompt's token ids")
        if not handoff.is_decode:
            return [Prompt(self._validate(ids, request, "prompt"))]
        if len(handoff.disaggregated_params) % request.n:
            raise invalid_field("disaggregated_params", f"needs one entry per choice, so {request.n} per prompt")
        prompts = []
        for params in handoff.disaggregated_params[:: request.n]:
            start, end = params.prompt_span or (0, len(ids))
            if not 0 <= start <= end <= len(ids):
                raise invalid_field(param, f"has {len(ids)} ids, which do not cover the prompt_span {start} to {end}")
            prompts.append(Prompt(self._validate(ids[start:end], request, param), in_reasoning=params.in_reasoning))
        return prompts

    def tokenize(self, request: TokenizeRequest) -> list[int]:
        """This bypasses the token cache, because the request has no cache salt to keep its tenant apart."""
        if request.messages is None:
            param, text, add_special_tokens = "prompt", request.prompt or "", request.add_special_tokens
        else:
            param, text, add_special_tokens = "messages", self.text.chat().render(request.messages, request).text, False
        limit = max(self.max_model_len, MAX_TOKENIZE_TOKENS)
        try:
            return self.text.tokenizer(param).encode_within(text, limit, add_special_tokens=add_special_tokens)
        except TooManyTokens as error:
            raise self._too_long(error.at_least, 0, param, "at least ") from None

    def _encode(
        self, text: str, request: GenerationOptions, param: str, max_new_chars: int, *, add_special_tokens: bool
    ) -> NDArray[np.int32]:
        cache, salt, limit = self.text.token_cache(param), request.cache_salt, self.max_model_len
        try:
            return cache.encode(text, salt, limit, add_special_tokens=add_special_tokens, max_new_chars=max_new_chars)
        except TooManyTokens as error:
            raise self._too_long(error.at_least, 0, param, "at least ") from None

    def _validate(
        self, ids: list[int] | NDArray[np.integer], request: GenerationOptions, param: str
    ) -> NDArray[np.int32]:
        if not len(ids):
            raise invalid_field(param, "the prompt is empty")
        num_output = request.token_limit
        # Agents send one large max_tokens to every model. At or above the context length, it means "no limit".
        if num_output is None or num_output >= self.max_model_len:
            num_output = max(request.min_tokens, 1)
        if len(ids) + num_output > self.max_model_len:
            raise self._too_long(len(ids), num_output, param)
        return token_ids.checked_ids(ids, len(self.text.token_bytes), param)

    def _too_long(self, prompt: int, num_output: int, param: str, bound: str = "") -> ApiError:
        # The first sentence is OpenAI's wording, which clients match on.
        message = f"This model's maximum context length is {self.max_model_len} tokens. "
        message += f"The prompt has {bound}{prompt} tokens"
        if prompt > self.max_model_len:
            message += f", which is {bound}{prompt - self.max_model_len} too many."
        else:
            total = prompt + num_output
            excess = total - self.max_model_len
            message += f" and the completion needs {num_output}: {total} in all, which is {excess} too many."
        return ApiError(400, message, param=param, code="context_length_exceeded")
