"""The request schemas and limits of OpenAI's chat and completions APIs, and of `/tokenize` and `/detokenize`."""

from typing import Annotated, Any, Literal, Self

from pydantic import AliasChoices, AliasPath, BeforeValidator, Field, field_validator, model_validator

from baton_protocol import exact_json
from baton_protocol.conversation import (
    MAX_SCHEMA_BYTES,
    AllowedTools,
    ChatTemplateOptions,
    ChosenTool,
    Function,
    JsonSchema,
    Messages,
)
from baton_protocol.errors import invalid_field
from baton_protocol.schema import Schema, must_be

MAX_N = 128
MAX_CHOICES = 1024  # prompts times n
MAX_STOPS = 64
MAX_STOP_LENGTH = 1024
MAX_STOPS_LENGTH = 4096  # of all stop strings together, because matching partial stops is linear in their length
MAX_STOP_TOKENS = 1024
MAX_BIASES = 1024
MAX_LOGPROBS = 20
MAX_SALT_LENGTH = 1024
MAX_LISTED_CHOICES = 4096  # in `structured_outputs.choice`
MAX_SCHEMA_DEPTH = 64  # of a schema that is given as text, which the limit on a body's depth does not see
MAX_REQUEST_ID_LENGTH = 256
NO_BUDGET = -1

# On other servers these fields change the response, so Baton rejects them instead of silently ignoring them.
UNSUPPORTED = frozenset(
    # OpenAI
    {"audio", "function_call", "functions", "moderation", "suffix", "web_search_options"}
    # vLLM
    | {"allowed_token_ids", "bad_words", "chat_template", "documents", "logits_processors", "logprob_token_ids"}
    | {"prompt_embeds", "repetition_detection", "truncate_prompt_tokens", "use_beam_search", "watermarking"}
    | {"return_assistant_tokens_mask", "return_prompt_text", "routed_experts_prompt_start", "vllm_xargs"}
    | {"ec_transfer_params", "kv_transfer_params"}
    | {"guided_choice", "guided_grammar", "guided_json", "guided_regex", "guided_whitespace_pattern", "structural_tag"}
    # SGLang
    | {"custom_logit_processor", "ebnf", "json_schema", "lora_path", "no_stop_trim", "regex", "stop_regex"}
    | {"return_hidden_states", "return_routed_experts"}
)


TokenId = Annotated[int, Field(strict=True, ge=0, lt=2**31)]
TokenIds = Annotated[list[TokenId], Field(fail_fast=True)]
Stops = Annotated[
    list[Annotated[str, Field(max_length=MAX_STOP_LENGTH)]],
    Field(max_length=MAX_STOPS, fail_fast=True),
    BeforeValidator(lambda stop: [stop] if isinstance(stop, str) else stop, json_schema_input_type=str | list[str]),
]


_EMPTY_AS_NONE = BeforeValidator(lambda given: given or None)


class NamedSchema(Schema):
    definition: JsonSchema = Field(alias="schema")


class ResponseFormat(Schema):
    type: Literal["text", "json_object", "json_schema"] = "text"
    json_schema: NamedSchema | None = None

    @model_validator(mode="after")
    def _has_schema(self) -> Self:
        if self.type == "json_schema" and self.json_schema is None:
            raise ValueError("the type json_schema needs a json_schema")
        return self

    @property
    def required_schema(self) -> dict[str, Any] | None:
        if self.type == "json_schema" and self.json_schema:
            return self.json_schema.definition
        return {"type": "object"} if self.type == "json_object" else None


class StructuredOutputs(Schema):
    """vLLM's constraints on the content. Exactly one must be given."""

    unsupported = frozenset({"grammar", "structural_tag", "whitespace_pattern"})

    definition: Annotated[
        JsonSchema | None,
        BeforeValidator(
            lambda schema: exact_json.loads(schema, MAX_SCHEMA_DEPTH) if isinstance(schema, str) else schema,
            json_schema_input_type=str | dict[str, Any] | None,
        ),
    ] = Field(default=None, alias="json")
    json_object: bool = False
    regex: str | None = Field(default=None, max_length=MAX_SCHEMA_BYTES)
    choice: Annotated[list[str], Field(min_length=1, max_length=MAX_LISTED_CHOICES, fail_fast=True)] | None = None

    @model_validator(mode="after")
    def _has_one_constraint(self) -> Self:
        if sum(given is not None for given in (self.definition, self.regex, self.choice)) + self.json_object != 1:
            raise ValueError("give exactly one of json, json_object, regex and choice")
        if (length := sum(map(len, self.choice or ()))) > MAX_SCHEMA_BYTES:
            raise ValueError(f"the choices have {length} characters in all, and the limit is {MAX_SCHEMA_BYTES}")
        return self

    @property
    def required_schema(self) -> dict[str, Any] | None:
        return {"type": "object"} if self.json_object else self.definition


class StreamOptions(Schema):
    include_usage: bool = False
    continuous_usage_stats: bool = False


class GenerationOptions(Schema):
    """The fields that chat and completions share. A sampling field that is None takes the model's default."""

    unsupported = UNSUPPORTED

    model: str | None = None
    stream: bool = False
    stream_options: StreamOptions = Field(default_factory=StreamOptions)
    n: int = Field(default=1, ge=1, le=MAX_N)
    best_of: int | None = None
    max_tokens: int | None = Field(default=None, ge=0, lt=2**63)
    max_completion_tokens: int | None = Field(default=None, ge=0, lt=2**63)
    min_tokens: int = Field(default=0, ge=0, lt=2**63)
    seed: int | None = Field(default=None, ge=-(2**63), lt=2**64)
    temperature: float | None = Field(default=None, ge=0, le=100)
    top_p: float | None = Field(default=None, ge=0, le=1)
    top_k: int | None = Field(default=None, ge=-1)
    min_p: float | None = Field(default=None, ge=0, le=1)
    presence_penalty: float = Field(default=0, ge=-2, le=2)
    frequency_penalty: float = Field(default=0, ge=-2, le=2)
    repetition_penalty: float | None = Field(default=None, ge=0.01, le=100)
    logit_bias: dict[Annotated[int, Field(ge=0, lt=2**31)], Annotated[float, Field(ge=-100, le=100)]] = Field(
        default_factory=dict, max_length=MAX_BIASES
    )
    stop: Stops = Field(default_factory=list)
    stop_token_ids: TokenIds = Field(default_factory=list, max_length=MAX_STOP_TOKENS)
    include_stop_str_in_output: bool = False
    ignore_eos: bool = False
    skip_special_tokens: bool = True
    return_token_ids: bool = False
    return_tokens_as_token_ids: bool = False
    prompt_logprobs: int | None = Field(default=None, ge=0, le=MAX_LOGPROBS)
    response_format: ResponseFormat = Field(default_factory=ResponseFormat)
    structured_outputs: Annotated[StructuredOutputs | None, _EMPTY_AS_NONE] = None
    request_id: str = Field(default="", max_length=MAX_REQUEST_ID_LENGTH)  # becomes the response's id
    cache_salt: str = Field(default="", max_length=MAX_SALT_LENGTH)
    priority: int = Field(default=0, ge=-(2**63), lt=2**63)

    @field_validator("logit_bias", mode="before")
    @classmethod
    def _limit_biases(cls, biases: Any) -> Any:
        # pydantic would validate every entry before it checked `max_length`.
        if isinstance(biases, dict) and len(biases) > MAX_BIASES:
            raise ValueError(f"at most {MAX_BIASES} tokens can have a bias")
        return biases

    @model_validator(mode="after")
    def _check_consistency(self) -> Self:
        if self.best_of not in (None, self.n):
            raise invalid_field("best_of", "only a value equal to n is supported")
        if (length := sum(map(len, self.stop))) > MAX_STOPS_LENGTH:
            raise invalid_field(
                "stop", f"the strings have {length} characters in all, and the limit is {MAX_STOPS_LENGTH}"
            )
        if self.token_limit is not None and self.min_tokens > self.token_limit:
            raise invalid_field("min_tokens", f"{self.min_tokens} is more than max_tokens, {self.token_limit}")
        if self.structured_outputs and self.response_format.type != "text":
            raise invalid_field("structured_outputs", "cannot be used with response_format")
        return self

    @property
    def constrains_content(self) -> bool:
        return self.structured_outputs is not None or self.response_format.type != "text"

    @property
    def token_limit(self) -> int | None:
        return self.max_tokens if self.max_completion_tokens is None else self.max_completion_tokens


class ChatOptions(GenerationOptions, ChatTemplateOptions):
    """A chat request without its messages. A decode request has this form, since it carries token ids instead."""

    unsupported = UNSUPPORTED | {"add_special_tokens", "echo"}

    logprobs: bool = False
    top_logprobs: int = Field(default=0, ge=0, le=MAX_LOGPROBS)
    tool_choice: Annotated[
        Literal["none", "auto", "required"] | ChosenTool | AllowedTools,
        must_be("none, auto, required, a named function or allowed_tools"),
    ] = "auto"
    parallel_tool_calls: bool = True
    thinking_token_budget: int | None = Field(
        default=None,
        ge=NO_BUDGET,
        lt=2**63,
        validation_alias=AliasChoices("thinking_token_budget", AliasPath("thinking", "budget_tokens")),
    )
    include_reasoning: bool = True
    verbosity: Annotated[Literal["medium"], must_be("medium, because these models have no such setting")] = "medium"
    modalities: list[Literal["text"]] = Field(default_factory=list, fail_fast=True)

    @model_validator(mode="after")
    def _check_satisfiable(self) -> Self:
        if self.token_limit == 0:
            raise invalid_field(
                "max_completion_tokens" if self.max_completion_tokens == 0 else "max_tokens", "must be 1 or more"
            )
        if self.top_logprobs and not self.logprobs:
            raise invalid_field("top_logprobs", "needs logprobs to be true")
        unknown = (self._chosen_names or set()) - {tool.function.name for tool in self.tools}
        if unknown or (self.must_call and not self.callable_tools):
            raise invalid_field("tool_choice", "asks for a tool that is not in tools")
        if self.must_call and self.structured_outputs:
            raise invalid_field("structured_outputs", "cannot be used with a forced tool call")
        return self

    @property
    def reasoning_budget(self) -> int | None:
        """The most tokens that the reasoning may have, or None if there is no limit."""
        return None if self.thinking_token_budget == NO_BUDGET else self.thinking_token_budget

    @property
    def must_call(self) -> bool:
        if isinstance(self.tool_choice, AllowedTools):
            return self.tool_choice.allowed_tools.mode == "required"
        return self.tool_choice not in ("none", "auto")

    @property
    def callable_tools(self) -> list[Function]:
        names = self._chosen_names
        return [tool.function for tool in self.tools if names is None or tool.function.name in names]

    @property
    def _chosen_names(self) -> set[str] | None:
        """The names of the tools that `tool_choice` allows. None means every tool."""
        choice = self.tool_choice
        if isinstance(choice, AllowedTools):
            return {tool.function.name for tool in choice.allowed_tools.tools}
        if isinstance(choice, ChosenTool):
            return {choice.function.name}
        return set() if choice == "none" else None


class ChatRequest(ChatOptions):
    messages: Messages


class CompletionOptions(GenerationOptions):
    """A completion request without its prompt. A worker request has this form if it carries base64 token ids."""

    unsupported = UNSUPPORTED | {"tools"}

    logprobs: int | None = Field(default=None, ge=0, le=MAX_LOGPROBS)
    echo: bool = False
    thinking_token_budget: Annotated[Literal[-1], must_be("-1, because only chat enforces a budget")] = -1
    add_special_tokens: bool = True


class CompletionRequest(CompletionOptions):
    prompt: Annotated[
        str | TokenIds | Annotated[list[str], Field(fail_fast=True)] | Annotated[list[TokenIds], Field(fail_fast=True)],
        Field(union_mode="left_to_right"),
        must_be("a string, a list of token ids (whole numbers, 0 or more), or a list of either"),
    ]

    @model_validator(mode="after")
    def _limit_choices(self) -> Self:
        if (choices := len(self.prompts) * self.n) > MAX_CHOICES:
            raise invalid_field("prompt", f"prompts times n is {choices}, and the limit is {MAX_CHOICES}")
        return self

    @property
    def prompts(self) -> list[str | list[int]]:
        prompt: Any = self.prompt
        return prompt if prompt and isinstance(prompt, list) and not isinstance(prompt[0], int) else [prompt]


class TokenizeRequest(ChatTemplateOptions):
    model: str | None = None
    prompt: str | None = None
    messages: Messages | None = None
    add_special_tokens: bool = True

    @model_validator(mode="after")
    def _has_one_input(self) -> Self:
        if (self.prompt is None) == (self.messages is None):
            raise invalid_field("prompt", "give either prompt or messages")
        return self


class DetokenizeRequest(Schema):
    model: str | None = None
    tokens: TokenIds
