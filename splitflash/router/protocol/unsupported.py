"""This module refuses the options of other servers that we lack, so that none is ignored."""

from typing import Any

# These options of OpenAI, vLLM and SGLang would change an answer, and are not supported. Each is
# listed with the values that change nothing. Other unknown fields are ignored, as those servers do.
_UNSUPPORTED_OPTIONS: dict[str, tuple[Any, ...]] = {
    "length_penalty": (1,),
    "typical_p": (1,),
    "use_beam_search": (False,),
    "no_stop_trim": (False,),
    "return_hidden_states": (False,),
    "allowed_token_ids": ([],),
    "bad_words": ([],),
    "logits_processors": ([],),
    "functions": ([],),
    "documents": ([],),
    "stop_regex": ([],),
    "suffix": ("",),
    "chat_template": ("",),
    "lora_path": ("",),
    "truncate_prompt_tokens": (),
    "prompt_embeds": (),
    "audio": (),
    "web_search_options": (),
    "structural_tag": (),
    "custom_logit_processor": (),
    "guided_whitespace_pattern": (),
    "return_tokens_as_token_ids": (False,),
    "function_call": ("none",),
    "modalities": (["text"],),
    "no_repeat_ngram_size": (0,),
}
UNSUPPORTED_FIELD_NAMES = [*_UNSUPPORTED_OPTIONS, "best_of"]


def refuse_unsupported_options(body: dict[str, Any]) -> None:
    """Raise `ValueError` for the first option that asks for something that we cannot do."""
    unsupported = _UNSUPPORTED_OPTIONS | {"best_of": (1, body.get("n"))}
    for key, harmless_values in unsupported.items():
        value = body.get(key)
        if value is not None and value not in harmless_values:
            raise ValueError(f"{key} is not supported")
