"""This module wraps a model's Hugging Face tokenizer and its chat template."""

import inspect
import re
from functools import cache
from pathlib import Path
from typing import Any

from tokenizers.decoders import ByteLevel
from tokenizers.models import BPE, Unigram
from transformers import AutoTokenizer

from splitflash.config.schema import ToolFormat
from splitflash.errors import SetupError
from splitflash.router.protocol.errors import ApiError
from splitflash.router.text.markers import MARKERS, THINK_START, TOOL_CALL_START

# Only the decoder for batches releases the GIL, which would cost more than a short text takes.
_MAX_TOKENS_DECODED_WITH_GIL = 2048


class Tokenizer:
    """Encodes, decodes and renders chats. Its attributes say what the chat template can do."""

    def __init__(self, folder: Path) -> None:
        try:
            self._hf_tokenizer: Any = AutoTokenizer.from_pretrained(folder, trust_remote_code=False)
            self._backend = self._hf_tokenizer.backend_tokenizer
        except Exception as error:  # transformers and tokenizers raise many types.
            raise SetupError(f"cannot load the tokenizer in {folder}: {error}") from None
        self._backend.no_truncation()
        self._backend.no_padding()
        # These models would keep the first 10,000 words that each thread meets, at up to 8 KiB a
        # word. Encoding takes a fifth longer without that.
        if isinstance(self._backend.model, BPE | Unigram):
            self._backend.model._resize_cache(0)

        eos_token_id = self._hf_tokenizer.eos_token_id
        self.eos_token_ids = frozenset([] if eos_token_id is None else [eos_token_id])
        self.max_token_chars = max(map(len, self._backend.get_vocab()))

        # A marker that is one added token is never skipped as special: the chat parser needs it.
        self.marker_token_ids: dict[str, int] = {}
        self._special_token_ids: set[int] = set()
        for token_id, token in self._backend.get_added_tokens_decoder().items():
            if token.content in MARKERS:
                self.marker_token_ids[token.content] = token_id
            elif token.special:
                self._special_token_ids.add(token_id)

        # Under a byte-level decoder, a token of whole characters has one text wherever it stands.
        self.is_byte_level = isinstance(self._backend.decoder, ByteLevel)
        self.decode_token = cache(self._decode_token)
        # With byte fallback, a rare character is spelled in tokens that each stand for one byte.
        self.fallback_bytes: dict[int, bytes] = {}
        for byte in range(256):
            name = f"<0x{byte:02X}>"
            token_id = self._backend.token_to_id(name)
            if token_id is not None and self.decode([token_id]) != name:
                self.fallback_bytes[token_id] = bytes([byte])

        template = str(self._hf_tokenizer.chat_template or "")
        self.can_chat = bool(template)
        self.can_reason = THINK_START in template
        self.renders_tools = re.search(r"\btools\b", template) is not None
        is_llama3_template = "ipython" in template and TOOL_CALL_START not in template
        self.tool_format: ToolFormat = "llama3" if is_llama3_template else "hermes"

        render_arguments = inspect.signature(self._hf_tokenizer.apply_chat_template).parameters
        self._reserved_variables = {*render_arguments, "self", "messages", "conversations"}

    def to_json(self) -> str:
        """Return the tokenizer in the format of tokenizer.json."""
        return self._backend.to_str()

    def encode(self, text: str, *, add_special_tokens: bool = True) -> list[int]:
        # Of the backend's encoders, only those for batches release the GIL.
        (encoding,) = self._backend.encode_batch_fast([text], add_special_tokens=add_special_tokens)
        return encoding.ids

    def decode(self, token_ids: list[int], *, skip_special: bool = True) -> str:
        """Return the text. Markers of reasoning and tool calls stay, even if they are special."""
        if skip_special:
            token_ids = [each for each in token_ids if each not in self._special_token_ids]
        if len(token_ids) > _MAX_TOKENS_DECODED_WITH_GIL:
            return self._backend.decode_batch([token_ids], skip_special_tokens=False)[0]
        return self._backend.decode(token_ids, skip_special_tokens=False)

    def is_skipped(self, token_id: int, *, skip_special: bool) -> bool:
        """Return whether `decode` leaves a token out, as it does any id beyond the vocabulary."""
        if skip_special and token_id in self._special_token_ids:
            return True
        return self._backend.id_to_token(token_id) is None

    def render_chat(
        self, messages: list[dict[str, Any]], variables: dict[str, Any], **options: Any
    ) -> str:
        """Return the prompt for a chat. transformers renders the template in Jinja's sandbox.

        `options` are arguments of `apply_chat_template`. `variables` come from a client, and so
        may not name one of those arguments: that would let the client replace the template.
        """
        if not self.can_chat:
            raise ApiError("This model has no chat template. Use /v1/completions.", "messages")
        if reserved := sorted(self._reserved_variables & variables.keys()):
            raise ApiError(f"{reserved[0]} is no variable of the template.", "chat_template_kwargs")
        try:
            return self._hf_tokenizer.apply_chat_template(
                messages, tokenize=False, **options, **variables
            )
        except Exception as error:  # A template may raise anything.
            raise ApiError(f"The chat template refused the messages: {error}", "messages") from None

    def _decode_token(self, token_id: int, skip_special: bool) -> str:
        return self.decode([token_id], skip_special=skip_special)
