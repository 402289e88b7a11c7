"""This module wraps a model's Hugging Face tokenizer and its chat template."""

import logging
from array import array
from collections.abc import Sequence
from functools import cache
from pathlib import Path
from typing import Any

from tokenizers import processors
from tokenizers.decoders import ByteLevel
from tokenizers.models import BPE, Unigram
from transformers import AutoTokenizer, PreTrainedTokenizerFast

from splitflash.errors import SetupError
from splitflash.router.text.chat_template import ChatSettings, ChatTemplate

log = logging.getLogger(__name__)

# Only the decoder for batches releases the GIL, which would cost more than a short text takes.
_MAX_TOKENS_DECODED_WITH_GIL = 2048


class Tokenizer:
    """Encodes and decodes text, and holds the chat template."""

    def __init__(self, folder: Path, chat_settings: ChatSettings | None = None) -> None:
        try:
            self._hf_tokenizer = _load_hf_tokenizer(folder)
            self._backend = self._hf_tokenizer.backend_tokenizer
        except KeyboardInterrupt:
            raise
        except BaseException as error:  # Besides errors of many types, tokenizers may panic.
            raise SetupError(f"cannot load the tokenizer in {folder}: {error}") from None
        self._backend.no_truncation()
        self._backend.no_padding()
        _keep_spaces_in_offsets(self._backend.post_processor)
        # These models would keep the first 10,000 words that each thread meets, at up to 8 KiB a
        # word. Encoding takes a fifth longer without that.
        if isinstance(self._backend.model, BPE | Unigram):
            self._backend.model._resize_cache(0)

        eos_token_id = self._hf_tokenizer.eos_token_id
        self.eos_token_ids = frozenset([] if eos_token_id is None else [eos_token_id])
        self.max_token_chars = max(map(len, self._backend.get_vocab()))

        self.chat_template = ChatTemplate(self._hf_tokenizer, chat_settings or ChatSettings())
        self.can_chat = self.chat_template.exists

        # A marker that is one added token is never skipped as special: the chat parser needs it.
        self.marker_token_ids: dict[str, int] = {}
        self._special_token_ids: set[int] = set()
        for token_id, token in self._backend.get_added_tokens_decoder().items():
            if token.content in self.chat_template.markers:
                self.marker_token_ids[token.content] = token_id
            elif token.special:
                self._special_token_ids.add(token_id)

        # Under a byte-level decoder, a token of whole characters has one text wherever it stands.
        self.is_byte_level = isinstance(self._backend.decoder, ByteLevel)
        self.plain_token_ids = self.encode("a", add_special_tokens=False)
        self.decode_token = cache(self._decode_token)
        # With byte fallback, a rare character is spelled in tokens that each stand for one byte.
        self.fallback_bytes: dict[int, bytes] = {}
        for byte in range(256):
            name = f"<0x{byte:02X}>"
            token_id = self._backend.token_to_id(name)
            if token_id is not None and self.decode([token_id]) != name:
                self.fallback_bytes[token_id] = bytes([byte])

    def to_json(self) -> str:
        """Return the tokenizer in the format of tokenizer.json."""
        return self._backend.to_str()

    def encode(self, text: str, *, add_special_tokens: bool = True) -> list[int]:
        # Of the backend's encoders, only those for batches release the GIL.
        (encoding,) = self._backend.encode_batch_fast([text], add_special_tokens=add_special_tokens)
        return encoding.ids

    def text_offsets(self, text: str, *, add_special_tokens: bool = True) -> Sequence[int]:
        """Return the index in the text at which each token of `encode` begins."""
        (encoding,) = self._backend.encode_batch([text], add_special_tokens=add_special_tokens)
        offsets = array("i")
        previous_end = 0
        for start, end in encoding.offsets:
            # An added BOS or EOS is not in the text, and has the span (0, 0).
            offsets.append(start if end else previous_end)
            previous_end = end or previous_end
        return offsets

    def decode(self, token_ids: list[int], *, skip_special: bool = True) -> str:
        """Return the text. Markers of reasoning and tool calls stay, even if they are special."""
        if skip_special:
            token_ids = [each for each in token_ids if each not in self._special_token_ids]
        if len(token_ids) > _MAX_TOKENS_DECODED_WITH_GIL:
            return self._backend.decode_batch([token_ids], skip_special_tokens=False)[0]
        return self._backend.decode(token_ids, skip_special_tokens=False)

    def token_names(self, token_ids: list[int]) -> list[str]:
        """Return the tokens as the vocabulary spells them, such as "Ġthe"."""
        return [self._backend.id_to_token(token_id) for token_id in token_ids]

    def is_skipped(self, token_id: int, *, skip_special: bool) -> bool:
        """Return whether `decode` leaves a token out, as it does any id beyond the vocabulary."""
        if skip_special and token_id in self._special_token_ids:
            return True
        return self._backend.id_to_token(token_id) is None

    def _decode_token(self, token_id: int, skip_special: bool) -> str:
        return self.decode([token_id], skip_special=skip_special)


def _load_hf_tokenizer(folder: Path) -> Any:
    """Load tokenizer.json as it is, with the special and added tokens of tokenizer_config.json.

    `AutoTokenizer` would keep only the file's vocabulary, and split text by the rules of the class
    that the config names. Those are not always the rules that the model was trained with.
    """
    if Path(folder, "tokenizer.json").is_file():
        return PreTrainedTokenizerFast.from_pretrained(folder, split_special_tokens=False)
    log.warning(
        "%s has no tokenizer.json, so text is split by transformers' rules for its tokenizer "
        "class. They may differ from those that the model was trained with.",
        folder,
    )
    return AutoTokenizer.from_pretrained(folder, trust_remote_code=False)


def _keep_spaces_in_offsets(post_processor: Any) -> None:
    """Make a token's offset that of its leading space. This changes no id."""
    if isinstance(post_processor, processors.Sequence):
        for step in post_processor:  # type: ignore[attr-defined]  # It has only __getitem__.
            _keep_spaces_in_offsets(step)
    elif isinstance(post_processor, processors.ByteLevel):
        post_processor.trim_offsets = False
