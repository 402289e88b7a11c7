"""The bodies that clients send. A null means the same as leaving the field out."""

from typing import Annotated, Any, Literal

from pydantic import BaseModel, BeforeValidator, ConfigDict, Field, field_validator, model_validator

from splitflash.router.api import limits

# Options of OpenAI, vLLM and SGLang that would change an answer, with the values that would not.
# Any other unknown field is ignored, as those servers do.
_UNSUPPORTED: dict[str, tuple[Any, ...]] = {
    **dict.fromkeys(("length_penalty", "typical_p"), (1,)),
    **dict.fromkeys(("use_beam_search", "no_stop_trim", "return_hidden_states"), (False,)),
    **dict.fromkeys(("allowed_token_ids", "bad_words", "logits_processors"), ([],)),
    **dict.fromkeys(("functions", "documents", "stop_regex"), ([],)),
    **dict.fromkeys(("suffix", "chat_template", "ebnf", "guided_grammar", "lora_path"), ("",)),
    **dict.fromkeys(("truncate_prompt_tokens", "prompt_logprobs", "prompt_embeds"), ()),
    **dict.fromkeys(("audio", "web_search_options", "structural_tag"), ()),
    **dict.fromkeys(("custom_logit_processor", "guided_whitespace_pattern"), ()),
    "return_tokens_as_token_ids": (False,),
    "function_call": ("none",),
    "modalities": (["text"],),
    "no_repeat_ngram_size": (0,),
}

Schema = dict[str, Any]
TokenId = Annotated[int, Field(ge=0)]
Tokens = Annotated[list[TokenId], Field(fail_fast=True)]
Penalty = Annotated[float, Field(ge=-2, le=2)]
TopCount = Annotated[int, Field(ge=0, le=limits.TOP_LOGPROBS)]
Stop = Annotated[str, Field(max_length=limits.STOP_CHARACTERS)]
Choices = Annotated[list[str], Field(min_length=1)]


class Body(BaseModel):
    model_config = ConfigDict(strict=True, allow_inf_nan=False)

    @model_validator(mode="before")
    @classmethod
    def _normalize(cls, body: Any) -> Any:
        """To JSON Schema, and to vLLM and SGLang, 5.0 is an integer."""
        if not isinstance(body, dict):
            return body
        return {
            key: int(value) if isinstance(value, float) and value.is_integer() else value
            for key, value in body.items()
            if value is not None
        }


class StreamOptions(Body):
    include_usage: bool = False
    continuous_usage_stats: bool = False


class NamedSchema(Body):
    definition: Schema = Field(alias="schema")


class ResponseFormat(Body):
    type: Literal["text", "json_object", "json_schema"]
    json_schema: NamedSchema | None = None


class StructuredOutputs(Body):
    model_config = ConfigDict(extra="forbid")

    definition: Schema | str | None = Field(default=None, alias="json")
    json_object: bool = False
    regex: str | None = None
    choice: Choices | None = None


class SamplingFields(Body):
    """Those that a model's generation config may give defaults for."""

    temperature: Annotated[float, Field(ge=0, le=100)] = 1.0
    top_p: Annotated[float, Field(gt=0, le=1)] = 1.0
    top_k: Annotated[int, Field(ge=-1)] = 0
    min_p: Annotated[float, Field(ge=0, le=1)] = 0.0
    repetition_penalty: Annotated[float, Field(ge=0.01, le=100)] = 1.0


class Generation(SamplingFields):
    model: str = ""
    max_tokens: Annotated[int, Field(ge=0)] | None = None
    max_completion_tokens: Annotated[int, Field(ge=1)] | None = None
    min_tokens: Annotated[int, Field(ge=0)] = 0
    n: Annotated[int, Field(ge=1, le=limits.CHOICES)] = 1
    seed: Annotated[int, Field(ge=-(2**63), lt=2**64)] | None = None
    presence_penalty: Penalty = 0.0
    frequency_penalty: Penalty = 0.0
    logit_bias: Annotated[
        dict[
            Annotated[str, Field(pattern="^[0-9]{1,9}$")], Annotated[float, Field(ge=-100, le=100)]
        ],
        Field(max_length=limits.TOKEN_LIST),
    ] = {}
    stop: Stop | Annotated[list[Stop], Field(max_length=limits.STOPS)] = []
    stop_token_ids: Annotated[list[TokenId], Field(max_length=limits.TOKEN_LIST)] = []
    include_stop_str_in_output: bool = False
    ignore_eos: bool = False
    skip_special_tokens: bool = True
    stream: bool = False
    stream_options: StreamOptions = StreamOptions()
    cache_salt: Annotated[str, Field(max_length=1024)] = ""
    return_token_ids: bool = False
    return_meta_info: bool = False

    response_format: ResponseFormat | None = None
    structured_outputs: StructuredOutputs = StructuredOutputs()
    # The same, as SGLang and older versions of vLLM name them.
    json_schema: Schema | str | None = None
    regex: str | None = None
    guided_json: Schema | str | None = None
    guided_regex: str | None = None
    guided_choice: Choices | None = None

    @model_validator(mode="before")
    @classmethod
    def _refuse_unsupported(cls, body: Any) -> Any:
        if not isinstance(body, dict):
            return body
        for key, harmless in (_UNSUPPORTED | {"best_of": (1, body.get("n"))}).items():
            if body.get(key) not in (None, *harmless):
                raise ValueError(f"{key} is not supported")
        return body

    @field_validator("seed")
    @classmethod
    def _random_seed(cls, seed: int | None) -> int | None:
        """Chat front ends send -1 for a fresh answer each time, and vLLM takes it so."""
        return None if seed == -1 else seed

    @property
    def stops(self) -> list[str]:
        return [stop for stop in ([self.stop] if isinstance(self.stop, str) else self.stop) if stop]

    @property
    def top_count(self) -> int | None:
        """How many alternatives to give beside each token's logprob. None is no logprobs."""
        return None


class CompletionRequest(Generation):
    prompt: (
        str
        | Tokens
        | Annotated[list[str], Field(fail_fast=True)]
        | Annotated[list[Tokens], Field(fail_fast=True)]
    )
    echo: bool = False
    logprobs: TopCount | None = None
    add_special_tokens: bool = True

    @model_validator(mode="wrap")
    @classmethod
    def _default_length(cls, body: Any, handler: Any) -> Any:
        """As in OpenAI's API, 16 unless given. Here alone a null differs: it means no limit."""
        return handler({"max_tokens": 16} | body if isinstance(body, dict) else body)

    @property
    def top_count(self) -> int | None:
        return self.logprobs


class TextPart(Body):
    type: Literal["text"]
    text: str


class FunctionCall(Body):
    name: str
    arguments: str | Schema = "{}"


class ToolCall(Body):
    id: str = ""
    function: FunctionCall


class Message(Body):
    role: Literal["system", "developer", "user", "assistant", "tool"]
    content: Annotated[
        list[TextPart],
        BeforeValidator(
            lambda text: [{"type": "text", "text": text}] if isinstance(text, str) else text,
            json_schema_input_type=str | list[TextPart],
        ),
    ] = []
    name: str | None = None
    tool_calls: list[ToolCall] = []
    tool_call_id: str | None = None
    reasoning: str | None = None
    reasoning_content: str | None = None


class Function(Body):
    name: Annotated[str, Field(min_length=1, max_length=256)]
    description: str | None = None
    parameters: Schema | None = None


class Tool(Body):
    type: Literal["function"] = "function"
    function: Function


class ChatRequest(Generation):
    messages: Annotated[list[Message], Field(fail_fast=True), Field(min_length=1)]
    logprobs: bool = False
    top_logprobs: TopCount = 0
    tools: Annotated[list[Tool], Field(max_length=limits.TOOLS)] = []
    tool_choice: Literal["none", "auto", "required"] | Tool = "auto"
    parallel_tool_calls: bool = True
    chat_template_kwargs: dict[str, Any] = {}
    reasoning_effort: str | None = None
    add_generation_prompt: bool = True
    continue_final_message: bool = False
    add_special_tokens: bool = False
    echo: Literal[False] = False

    @property
    def top_count(self) -> int | None:
        return self.top_logprobs if self.logprobs else None
