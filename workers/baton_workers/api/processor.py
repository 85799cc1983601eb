"""Turns a validated request into choices and engine jobs, after replaying any tokens that other workers generated."""

import hashlib
import secrets
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any

from baton_protocol.conversation import ChosenTool, Function
from baton_protocol.errors import invalid_field
from baton_protocol.handoff import DisaggregatedParams, Handoff
from baton_protocol.openai import ChatOptions, CompletionOptions
from baton_protocol.token_ids import checked_ids
from baton_workers.api.choices import ChatChoice, Choice, ChoiceDelta, CompletionChoice, OutputOptions
from baton_workers.api.echo import build_echo
from baton_workers.api.logprobs import LogprobFormat
from baton_workers.api.prompts import Prompt
from baton_workers.engine.interface import SEED_LIMIT, GrammarSpec, Job, Logprob, SamplingParams
from baton_workers.text.grammars.output_grammar import OutputConstraints
from baton_workers.text.model_text import SAMPLING_DEFAULTS, ModelText
from baton_workers.text.tool_calls.formats import ToolCallFormat
from baton_workers.text.tool_calls.parser import OutputParser

COMPLETION_MAX_TOKENS = 16  # OpenAI's default
SEED_STRIDE = 0x9E3779B97F4A7C15  # separates the seeds of a prompt's choices, so seeds 1 and 2 share none
MAX_INLINE_TOKENS = 32  # up to this many choices or replayed tokens are cheaper to process than a thread switch


@dataclass(frozen=True)
class WorkerRequest:
    """One parsed HTTP request: a prefill request, a decode request, or both in one."""

    options: ChatOptions | CompletionOptions
    handoff: Handoff
    prompts: list[Prompt]
    max_model_len: int  # the lower of the router's limit and this worker's

    @property
    def params(self) -> DisaggregatedParams:
        return self.handoff.disaggregated_params[0]

    @property
    def is_prefill(self) -> bool:
        return self.params.request_type == "context_only"

    @property
    def is_decode(self) -> bool:
        return self.handoff.is_decode

    @property
    def echoes(self) -> bool:
        return isinstance(self.options, CompletionOptions) and self.options.echo

    @property
    def logprobs(self) -> int | None:
        options = self.options
        if isinstance(options, ChatOptions):
            return options.top_logprobs if options.logprobs else None
        return options.logprobs

    @property
    def needs_prompt_logprobs(self) -> bool:
        is_asked = self.options.prompt_logprobs is not None or (self.echoes and self.logprobs is not None)
        return is_asked and not self.is_decode

    @property
    def must_call(self) -> bool:
        return isinstance(self.options, ChatOptions) and self.options.must_call

    @property
    def requires_structure(self) -> bool:
        """Whether the output must be tool calls, or content of a given form."""
        return self.must_call or self.options.constrains_content

    @cached_property
    def is_constrained(self) -> bool:
        """Whether a grammar applies: structure is required, a tool is strict, or only some tools are allowed."""
        if self.requires_structure or not isinstance(self.options, ChatOptions):
            return self.requires_structure
        tools = self.options.callable_tools
        return any(tool.strict for tool in tools) or 0 < len(tools) < len(self.options.tools)

    @property
    def is_cheap_to_process(self) -> bool:
        replayed = sum(len(params.first_gen_tokens) for params in self.handoff.disaggregated_params)
        replayed += sum(map(len, self.params.resume_tokens))
        return max(replayed, len(self.prompts) * self.options.n) <= MAX_INLINE_TOKENS and not self.echoes


@dataclass
class ResponseState:
    request: WorkerRequest
    response_id: str
    job_id: str
    choices: list[Choice] = field(default_factory=list)
    running: list[tuple[Choice, Job]] = field(default_factory=list)  # the choices that the replay did not finish
    undelivered: list[ChoiceDelta] = field(default_factory=list)  # replayed tokens that the client has not received


class RequestProcessor:
    def __init__(self, request: WorkerRequest, text: ModelText, request_id: str) -> None:
        self._request, self._text = request, text
        options = self._options = request.options
        self._vocab_size = len(text.token_bytes)
        self._seed = secrets.randbits(63) if options.seed is None else options.seed
        self._tools: list[Function] = []
        self._single_call = False
        if isinstance(options, ChatOptions):
            self._tools = options.callable_tools
            # A model that was not trained on tools would repeat a forced call forever.
            untrained = request.is_constrained and not text.chat().template.trained_on_tools
            is_named = isinstance(options.tool_choice, ChosenTool)
            self._single_call = untrained or is_named or not options.parallel_tool_calls
        response_id = hashlib.blake2b(f"{request_id} {self._seed}".encode(), digest_size=12).hexdigest()
        router_id = request.params.disagg_request_id
        job_id = secrets.token_hex(16) if router_id is None else str(router_id)
        self._state = ResponseState(request, response_id, job_id)

    def process(self) -> ResponseState:
        request, options = self._request, self._options
        checked_ids(options.stop_token_ids, self._vocab_size, "stop_token_ids")
        checked_ids(list(options.logit_bias), self._vocab_size, "logit_bias")
        if any(options.stop):
            self._text.tokenizer("stop")  # raises if the model has no tokenizer
        if request.params.resume_tokens and len(request.params.resume_tokens) != len(request.prompts) * options.n:
            raise invalid_field("disaggregated_params", "resume_tokens needs one list for each choice")
        grammar = self._grammar() if request.is_constrained else None
        for prompt in request.prompts:
            output_options = self._output_options(prompt)
            echo = self._history(len(self._state.choices)).echo
            if request.echoes:
                echo = echo or build_echo(prompt, output_options)
            for _ in range(options.n):
                choice = self._new_choice(len(self._state.choices), prompt, output_options)
                self._state.choices.append(choice)
                history = self._history(choice.index)
                choice.echo = echo
                self._replay(choice, history)
                if not choice.finish:
                    self._add_job(choice, history, self._grammar_for(choice, grammar))
        return self._state

    def _sampling_params(self, choice_index: int) -> SamplingParams:
        """A request's value overrides the checkpoint's default, which overrides that of `SamplingParams`."""
        options = self._options
        values: dict[str, Any] = {}
        for source in (self._text.defaults, options):
            values |= {name: value for name in SAMPLING_DEFAULTS if (value := getattr(source, name)) is not None}
        if not 0 < values.get("top_k", 0) < self._vocab_size:
            values["top_k"] = 0  # no limit
        if values.get("top_p") == 0:  # the smallest nucleus is the most likely token
            values |= {"top_p": 1.0, "top_k": 1}
        return SamplingParams(
            seed=(self._seed + (choice_index % options.n) * SEED_STRIDE) % SEED_LIMIT,
            presence_penalty=options.presence_penalty,
            frequency_penalty=options.frequency_penalty,
            logit_bias=options.logit_bias,
            **values,
        )

    def _grammar(self) -> GrammarSpec:
        request, options = self._request, self._options
        if options.min_tokens and request.requires_structure:
            raise invalid_field("min_tokens", "cannot be used with structured output or a forced tool call")
        structured = options.structured_outputs
        constraints = OutputConstraints(
            content_schema=None if request.must_call else (structured or options.response_format).required_schema,
            content_regex=structured.regex if structured else None,
            content_choices=structured.choice if structured else None,
            content_param="structured_outputs" if structured else "response_format",
            tools=self._tools,
            tool_format=self._text.chat().template.tool_format if self._tools else ToolCallFormat.JSON,
            single_call=self._single_call,
            free_text=not request.requires_structure,
        )
        return self._text.grammars(constraints.param).build_spec(constraints)

    def _grammar_for(self, choice: Choice, grammar: GrammarSpec | None) -> GrammarSpec | None:
        """Add to the request's grammar whether the choice starts in reasoning, and its thinking budget."""
        budget = self._options.reasoning_budget if isinstance(self._options, ChatOptions) else None
        # A budget that cannot be reached is left out, since a constrained sequence needs a mask in every step.
        if budget is not None and budget < choice.output_options.max_tokens and self._may_reason(choice.prompt):
            grammar = replace(grammar or GrammarSpec("", "thinking_token_budget"), reasoning_budget=budget)
        return grammar and replace(grammar, in_reasoning=choice.prompt.in_reasoning)

    def _may_reason(self, prompt: Prompt) -> bool:
        """Whether the prompt has opened a reasoning block, or the model is free to open one."""
        supports_reasoning = self._text.chat().template.supports_reasoning
        return prompt.in_reasoning or (supports_reasoning and not self._request.requires_structure)

    def _output_options(self, prompt: Prompt) -> OutputOptions:
        options, text = self._options, self._text
        is_chat = isinstance(options, ChatOptions)
        remaining = self._request.max_model_len - len(prompt.ids)
        default = (text.defaults.max_tokens or remaining) if is_chat else COMPLETION_MAX_TOKENS
        requested = max(default, options.min_tokens) if options.token_limit is None else options.token_limit
        if text.max_output_tokens is not None:
            requested = min(requested, text.max_output_tokens)
        eos = frozenset[int]() if options.ignore_eos and not self._request.is_constrained else text.eos
        stop_tokens = eos.union(options.stop_token_ids)
        if options.min_tokens and len(stop_tokens) == self._vocab_size:
            raise invalid_field("min_tokens", "cannot be met when every token is a stop token")
        logprobs = None
        if (num_top := self._request.logprobs) is not None:
            logprobs = LogprobFormat(text.token_bytes, num_top, options.return_tokens_as_token_ids)
        return OutputOptions(
            token_bytes=text.token_bytes,
            skipped_tokens=(text.skipped_in_chat if is_chat else text.special) if options.skip_special_tokens else (),
            stop_strings=options.stop,
            stop_tokens=stop_tokens,
            include_stop=options.include_stop_str_in_output,
            min_tokens=options.min_tokens,
            max_tokens=min(remaining, requested),
            return_token_ids=options.return_token_ids,
            include_reasoning=isinstance(options, ChatOptions) and options.include_reasoning,
            logprobs=logprobs,
        )

    def _new_choice(self, index: int, prompt: Prompt, output_options: OutputOptions) -> Choice:
        if not isinstance(self._options, ChatOptions):
            return CompletionChoice(index, prompt, output_options)
        template, parser = self._text.chat().template, None
        if self._tools or template.supports_reasoning or prompt.in_reasoning:
            parser = OutputParser(
                template.tool_format,
                {tool.name: tool.parameters for tool in self._tools},
                supports_reasoning=template.supports_reasoning,
                in_reasoning=prompt.in_reasoning,
                single_call=self._single_call,
                constrained=self._request.is_constrained,
                constrained_content=self._request.requires_structure and not self._request.must_call,
            )
        return ChatChoice(index, prompt, output_options, parser, self._state.response_id)

    def _history(self, index: int) -> DisaggregatedParams:
        """Return what other workers did for a choice: its tokens so far and, on a decode request, its lease."""
        request = self._request
        if request.is_decode:
            return request.handoff.disaggregated_params[index]
        tokens = request.params.resume_tokens[index] if request.params.resume_tokens else []
        return DisaggregatedParams(
            request_type="generation_only", first_gen_tokens=tokens, delivered_tokens=len(tokens)
        )

    def _replay(self, choice: Choice, history: DisaggregatedParams) -> None:
        tokens, logprobs = history.first_gen_tokens, history.first_gen_log_probs
        checked_ids(tokens, self._vocab_size, "first_gen_tokens")
        for position, token in enumerate(tokens):
            if choice.finish or not choice.output_options.max_tokens:
                raise invalid_field("disaggregated_params", f"choice {choice.index} has tokens after its end")
            if position < history.delivered_tokens:
                choice.add_token(token)
                continue
            logprob = None
            if self._request.logprobs is not None:
                if position >= len(logprobs):
                    raise invalid_field("first_gen_log_probs", "needs one entry for each undelivered token")
                logprob = Logprob(*logprobs[position])
                checked_ids([top_token for top_token, _ in logprob.top], self._vocab_size, "first_gen_log_probs")
            self._state.undelivered.append(choice.add_token(token, logprob))

    def _add_job(self, choice: Choice, history: DisaggregatedParams, grammar: GrammarSpec | None) -> None:
        request, options = self._request, self._options
        if grammar:  # check the replayed tokens here, so that an error is returned before the job is queued
            self._text.grammars(grammar.param).start(grammar, choice.tokens)
        scores_prompt = request.needs_prompt_logprobs and not choice.tokens
        num_tops = [request.logprobs, options.prompt_logprobs if scores_prompt else None]
        job = Job(
            request_id=self._state.job_id,
            prompt=choice.prompt.ids,
            max_tokens=choice.output_options.max_tokens,
            sampling=self._sampling_params(choice.index),
            generated=tuple(choice.tokens),
            stop_tokens=choice.output_options.stop_tokens,
            min_tokens=options.min_tokens,
            logprobs=max((num_top for num_top in num_tops if num_top is not None), default=None),
            prompt_logprobs=scores_prompt,
            grammar=grammar,
            cache_salt=options.cache_salt,
            priority=options.priority,
            hand_off=request.is_prefill,
            lease=history.encoded_opaque_state,
            shared_prefixes=self._text.shared_prefixes(choice.prompt.ids),
        )
        self._state.running.append((choice, job))
