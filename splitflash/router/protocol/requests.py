"""This module defines the fields that all requests share, and the body of a completion.

Class names and docstrings appear in /openapi.json. A null means the same as a missing field.
"""

from itertools import islice
from typing import Annotated, Any, ClassVar, Literal

from pydantic import BaseModel, BeforeValidator, ConfigDict, Field, field_validator, model_validator

from splitflash.router.protocol import limits
from splitflash.router.protocol.unsupported import (
    UNSUPPORTED_FIELD_NAMES,
    refuse_unsupported_options,
)

DEFAULT_COMPLETION_MAX_TOKENS = 16
_MAX_CHECKED_KEYS = 64  # This is more than the fields of any object that forbids unknown ones.

JsonSchema = dict[str, Any]
TokenId = Annotated[int, Field(ge=0)]
TokenIds = Annotated[list[TokenId], Field(fail_fast=True)]
TokenIdAsKey = Annotated[str, Field(pattern="^[0-9]{1,9}$")]
LogitBias = Annotated[float, Field(ge=-100, le=100)]
Penalty = Annotated[float, Field(ge=-2, le=2)]
NumTopLogprobs = Annotated[int, Field(ge=0, le=limits.MAX_TOP_LOGPROBS)]
StopString = Annotated[str, Field(max_length=limits.MAX_STOP_STRING_CHARS)]
AllowedTexts = Annotated[list[str], Field(min_length=1, fail_fast=True)]


def _check_num_biases(logit_bias: Any) -> Any:
    """Refuse too many entries at once. pydantic would validate them all before it counts them."""
    if isinstance(logit_bias, dict) and len(logit_bias) > limits.MAX_LISTED_TOKEN_IDS:
        raise ValueError(f"Dictionary should have at most {limits.MAX_LISTED_TOKEN_IDS} items")
    return logit_bias


class Body(BaseModel):
    """Every JSON object in a request is validated strictly: "5" is no number, and 1 is no bool."""

    model_config = ConfigDict(strict=True, allow_inf_nan=False)

    @model_validator(mode="before")
    @classmethod
    def _normalize(cls, body: Any) -> Any:
        """Drop nulls, and take 5.0 for an integer, as JSON Schema, vLLM and SGLang do."""
        if not isinstance(body, dict):
            return body
        normalized = {}
        for key, value in body.items():
            if isinstance(value, float) and value.is_integer():
                normalized[key] = int(value)
            elif value is not None:
                normalized[key] = value
        if len(normalized) > _MAX_CHECKED_KEYS and cls.model_config.get("extra") == "forbid":
            # Each unknown key would become an error, and only the first is reported.
            return dict(islice(normalized.items(), _MAX_CHECKED_KEYS))
        return normalized


class StreamOptions(Body):
    include_usage: bool = False
    continuous_usage_stats: bool = False


class NamedSchema(Body):
    definition: JsonSchema = Field(alias="schema")


class ResponseFormat(Body):
    type: Literal["text", "json_object", "json_schema"]
    json_schema: NamedSchema | None = None
    definition: JsonSchema | None = Field(default=None, alias="schema")  # llama.cpp has it here.


class StructuredOutputs(Body):
    model_config = ConfigDict(extra="forbid")

    definition: JsonSchema | str | None = Field(default=None, alias="json")
    json_object: bool = False
    regex: str | None = None
    choice: AllowedTexts | None = None
    grammar: str | None = None


class SamplingFields(Body):
    """A model's generation_config.json may give defaults for these fields."""

    temperature: Annotated[float, Field(ge=0, le=100)] = 1.0
    top_p: Annotated[float, Field(ge=0, le=1)] = 1.0
    top_k: Annotated[int, Field(ge=-1)] = 0
    min_p: Annotated[float, Field(ge=0, le=1)] = 0.0
    repetition_penalty: Annotated[float, Field(ge=0.01, le=100)] = 1.0


class GenerationRequest(SamplingFields):
    """Chat and completion requests share these fields."""

    # If this is true, a limit for which the prompt leaves no room is lowered, and not refused.
    max_tokens_is_ceiling: ClassVar[bool] = False

    model: str = ""
    max_tokens: Annotated[int, Field(ge=0)] | None = None
    max_completion_tokens: Annotated[int, Field(ge=1)] | None = None
    min_tokens: Annotated[int, Field(ge=0)] = 0
    n: Annotated[int, Field(ge=1, le=limits.MAX_CHOICES_PER_PROMPT)] = 1
    seed: Annotated[int, Field(ge=-(2**63), lt=2**64)] | None = None
    presence_penalty: Penalty = 0.0
    frequency_penalty: Penalty = 0.0
    logit_bias: Annotated[
        dict[TokenIdAsKey, LogitBias],
        Field(max_length=limits.MAX_LISTED_TOKEN_IDS),
        BeforeValidator(_check_num_biases),
    ] = {}
    stop: StopString | Annotated[list[StopString], Field(max_length=limits.MAX_STOP_STRINGS)] = []
    stop_token_ids: Annotated[list[TokenId], Field(max_length=limits.MAX_LISTED_TOKEN_IDS)] = []
    include_stop_str_in_output: bool = False
    ignore_eos: bool = False
    skip_special_tokens: bool = True
    stream: bool = False
    stream_options: StreamOptions = StreamOptions()
    cache_salt: Annotated[str, Field(max_length=1024)] = ""
    priority: Annotated[int, Field(ge=-(2**63), lt=2**63)] = 0
    prompt_logprobs: NumTopLogprobs | None = None
    return_token_ids: bool = False
    return_meta_info: bool = False

    response_format: ResponseFormat | None = None
    structured_outputs: StructuredOutputs = StructuredOutputs()
    # SGLang, llama.cpp and older versions of vLLM ask for structured output under these names.
    json_schema: JsonSchema | str | None = None
    regex: str | None = None
    guided_json: JsonSchema | str | None = None
    guided_regex: str | None = None
    guided_choice: AllowedTexts | None = None
    grammar: str | None = None
    ebnf: str | None = None
    guided_grammar: str | None = None

    @classmethod
    def known_field_names(cls) -> list[str]:
        """Return the names that are either used or refused. All others are ignored."""
        return sorted({*cls.model_fields, *UNSUPPORTED_FIELD_NAMES})

    @model_validator(mode="before")
    @classmethod
    def _refuse_unsupported(cls, body: Any) -> Any:
        if isinstance(body, dict):
            refuse_unsupported_options(body, cls.model_fields)
        return body

    @field_validator("seed")
    @classmethod
    def _minus_one_is_no_seed(cls, seed: int | None) -> int | None:
        """Chat front ends send -1 for a fresh answer each time, and vLLM takes it so."""
        return None if seed == -1 else seed

    @property
    def stop_strings(self) -> list[str]:
        """This is `stop` as a list, without empty strings."""
        given = [self.stop] if isinstance(self.stop, str) else self.stop
        return [stop for stop in given if stop]

    @property
    def requested_max_tokens(self) -> int | None:
        """This is the limit under either of its names. The newer name wins."""
        if self.max_completion_tokens is not None:
            return self.max_completion_tokens
        return self.max_tokens

    @property
    def num_top_logprobs(self) -> int | None:
        """This many alternatives come with each token's logprob. None asks for no logprobs."""
        return None


class CompletionRequest(GenerationRequest):
    prompt: (
        str
        | TokenIds
        | Annotated[list[str], Field(fail_fast=True)]
        | Annotated[list[TokenIds], Field(fail_fast=True)]
    )
    echo: bool = False
    logprobs: NumTopLogprobs | None = None
    add_special_tokens: bool = True

    @model_validator(mode="wrap")
    @classmethod
    def _default_max_tokens(cls, body: Any, handler: Any) -> Any:
        """Apply OpenAI's default before nulls are dropped, since a null here means no limit."""
        if isinstance(body, dict):
            body = {"max_tokens": DEFAULT_COMPLETION_MAX_TOKENS} | body
        return handler(body)

    @property
    def prompts(self) -> list[str | list[int]]:
        """This is `prompt` as a list of prompts, each of them text or token ids."""
        prompt: Any = self.prompt
        is_one_prompt = isinstance(prompt, str) or not prompt or isinstance(prompt[0], int)
        return [prompt] if is_one_prompt else prompt

    @property
    def num_top_logprobs(self) -> int | None:
        return self.logprobs
