"""What `--speculative-config` takes."""

from typing import Annotated, Literal, Self

from pydantic import BeforeValidator, Field, ValidationError, model_validator

from baton_runtime.settings.base import Settings


class SpeculativeConfig(Settings):
    """The JSON of `--speculative-config`, in vLLM's words."""

    method: Literal["mtp", "ngram"]
    num_speculative_tokens: int = Field(ge=1, le=15)
    prompt_lookup_min: int = Field(default=2, ge=1, le=16)  # tokens that an ngram must match, at least and at most
    prompt_lookup_max: int = Field(default=8, ge=1, le=16)

    def __str__(self) -> str:
        return self.model_dump_json()

    @model_validator(mode="after")
    def _lookups_in_order(self) -> Self:
        if self.prompt_lookup_min > self.prompt_lookup_max:
            raise ValueError(f"prompt_lookup_min is more than prompt_lookup_max, {self.prompt_lookup_max}")
        return self


def _from_json(given: object) -> object:
    try:
        return SpeculativeConfig.model_validate_json(given) if isinstance(given, str) else given
    except ValidationError as error:
        fault = error.errors()[0]
        raise ValueError(": ".join([*map(str, fault["loc"]), fault["msg"].removeprefix("Value error, ")])) from None


Speculation = Annotated[SpeculativeConfig | None, BeforeValidator(_from_json)]
