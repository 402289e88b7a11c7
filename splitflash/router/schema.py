"""The bodies that clients send."""

from typing import Annotated, Any, Literal

from pydantic import BaseModel, ConfigDict, Field, model_validator

# Options of OpenAI, vLLM and SGLang that would change an answer, with the values that do not.
_UNSUPPORTED: dict[str, tuple[Any, ...]] = {
    "n": (1,),
    "stop": ([],),
    "frequency_penalty": (0,),
    "presence_penalty": (0,),
    "repetition_penalty": (1,),
    "logit_bias": ({},),
    "logprobs": (False,),
    "tools": ([],),
    "response_format": ({"type": "text"},),
    "echo": (False,),
}


class Body(BaseModel):
    model_config = ConfigDict(strict=True, allow_inf_nan=False)


class StreamOptions(Body):
    include_usage: bool | None = None


class Generation(Body):
    model: str | None = None
    max_tokens: Annotated[int, Field(ge=1)] | None = None
    temperature: Annotated[float, Field(ge=0)] | None = None
    top_p: Annotated[float, Field(gt=0, le=1)] | None = None
    top_k: Annotated[int, Field(ge=-1)] | None = None
    seed: Annotated[int, Field(ge=-(2**63), lt=2**64)] | None = None
    stream: bool | None = None
    stream_options: StreamOptions | None = None
    ignore_eos: bool = False
    cache_salt: str | None = None
    return_token_ids: bool | None = None
    return_meta_info: bool | None = None

    @model_validator(mode="before")
    @classmethod
    def _refuse_unsupported(cls, body: Any) -> Any:
        for key, harmless in _UNSUPPORTED.items() if isinstance(body, dict) else ():
            if body.get(key) not in (None, *harmless):
                raise ValueError(f"{key} is not supported")
        return body


class Message(Body):
    role: Literal["system", "user", "assistant"]
    content: str


class ChatRequest(Generation):
    messages: Annotated[list[Message], Field(min_length=1)]


class CompletionRequest(Generation):
    prompt: str | list[int]
    max_tokens: Annotated[int, Field(ge=1)] | None = 16
