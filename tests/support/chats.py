"""This module gives the router's text code a model with any chat template, and no weights."""

import json
import tempfile
from functools import cache
from pathlib import Path

import numpy as np
import pytest
from transformers import AutoTokenizer

from splitflash.engine.sampling.grammar import Grammar, Vocabulary
from splitflash.router.protocol.chat import ChatRequest
from splitflash.router.protocol.parsing import parse_body
from splitflash.router.protocol.requests import SamplingFields
from splitflash.router.text.call_writer import write_call
from splitflash.router.text.chat_formats import (
    CHAT_FORMATS,
    GEMMA_THOUGHT,
    MISTRAL_THINK,
    REASONING_STYLES,
    THINK,
    all_markers,
)
from splitflash.router.text.chat_template import ChatSettings
from splitflash.router.text.input_processor import prepare_request
from splitflash.router.text.message_parts import JoinedParts
from splitflash.router.text.served_model import ServedModel
from splitflash.router.text.tokenizer import Tokenizer
from tests.support.checkpoints import EOS, SPECIALS, save_tokenizer

MARKER_KINDS = ["text", "tokens"]


@cache
def _tokenizer_folder(markers_as):
    """The tokenizer has a token for each byte, and perhaps a special one for each marker."""
    folder = tempfile.TemporaryDirectory()
    save_tokenizer(folder.name)
    tokenizer = AutoTokenizer.from_pretrained(folder.name)
    tokenizer.bos_token = SPECIALS[1]
    if markers_as == "tokens":
        markers = all_markers(*CHAT_FORMATS, *REASONING_STYLES)
        tokenizer.add_tokens(sorted(markers), special_tokens=True)
    tokenizer.save_pretrained(folder.name)
    return folder, len(tokenizer)


@cache
def chat_model(template, markers_as="tokens", tool_format="auto"):
    folder, vocab_size = _tokenizer_folder(markers_as)
    tokenizer = Tokenizer(Path(folder.name), ChatSettings(template, tool_format))
    return ServedModel(
        name="chat",
        tokenizer=tokenizer,
        vocabulary=Vocabulary(tokenizer.to_json(), vocab_size, (EOS,)),
        default_sampling=SamplingFields().model_dump(),
        default_max_tokens=None,
        max_prompt_tokens=1 << 16,
        max_model_len=1 << 17,
        verification="auto",
    )


def format_model(chat_format, markers_as="tokens"):
    """Return a model whose template writes this format's calls, and lets the model reason."""
    reasoning = reasoning_of(chat_format)
    call = write_call(chat_format, "sample_function", {"sample_key": "sample_value"})
    template = (
        "{% for message in messages %}{{ message.role }}: {{ message.content }}\n"
        "{% for call in message.tool_calls %}{{ " + json.dumps(call) + " }}{% endfor %}{% endfor %}"
        "{{ opening }}{# tools " + reasoning.start + " #}"
    )
    model = chat_model(template, markers_as)
    assert model.tokenizer.chat_template.format == chat_format
    return model


def reasoning_of(chat_format):
    if chat_format.channels:
        return chat_format.channels.reasoning
    return {"gemma4": GEMMA_THOUGHT, "mistral": MISTRAL_THINK}.get(chat_format.name, THINK)


def each_format(test):
    names = [f"{each.name}-{index}" for index, each in enumerate(CHAT_FORMATS)]
    return pytest.mark.parametrize("chat_format", CHAT_FORMATS, ids=names)(test)


def tool(name, parameters=None, *, strict=False):
    function = {"name": name, "parameters": parameters, "strict": strict}
    return {"type": "function", "function": function}


def message(reasoning="", content="", calls=()):
    """Return what `Chat.parse` does. A call is a name, and its arguments as JSON or parsed."""
    return {"reasoning": reasoning, "content": content, "calls": list(calls)}


class Chat:
    """Holds a prepared request, and says what becomes of a model's answers to it."""

    def __init__(self, model, **fields):
        fields = {"messages": [{"role": "user", "content": "Hello"}]} | fields
        self.model = model
        self.request = prepare_request(
            model, parse_body(json.dumps(fields).encode(), ChatRequest), ""
        )
        (self.prompt,) = self.request.prompt_texts

    def parse(self, pieces, *, was_cut=False):
        """Parse the pieces in turn. Arguments stay a string unless they are valid JSON."""
        parser = self.request.new_parser()
        parts = JoinedParts()
        for piece in pieces:
            parts.extend(parser.push(piece))
        parts.extend(parser.finish(was_cut=was_cut))

        parsed = message()
        for kind, text in parts.to_list():
            if kind == "tool_name":
                parsed["calls"].append((text, ""))
            elif kind == "tool_arguments":
                parsed["calls"].append((parsed["calls"].pop()[0], _json_or_text(text)))
            else:
                parsed[kind] += text
        return parsed

    def parse_however_cut(self, text, **options):
        """Parse the text whole, by character, and in any two pieces, which must all agree."""
        whole = self.parse([text], **options)
        assert self.parse(text, **options) == whole
        for cut in range(len(text)):
            assert self.parse([text[:cut], text[cut:]], **options) == whole
        return whole

    def grammar(self):
        return Grammar(self.model.vocabulary, self.request.grammar.source)

    def allows(self, text):
        """Return whether each token, and then EOS, is in the mask that a worker would compute."""
        grammar = self.grammar()
        for token_id in [*self.model.tokenizer.encode(text, add_special_tokens=False), EOS]:
            mask = grammar.compute_mask()
            assert mask, grammar.error
            if not mask[token_id // 8] >> token_id % 8 & 1:
                return False
            grammar.accept_tokens([token_id])
        return True

    def random_answer(self, rng, max_tokens=600):
        """Return the token ids of a random walk through the grammar, or None if it runs too long.

        The walk likes what ends a value or a part, since free text would else never end.
        """
        tokenizer = self.model.tokenizer
        weights = np.ones(self.model.vocabulary.size)
        weights[tokenizer.encode('"]},\n<[', add_special_tokens=False)] = 30
        weights[[EOS, *tokenizer.marker_token_ids.values()]] = 30
        grammar = self.grammar()
        token_ids = []
        while len(token_ids) < max_tokens:
            mask = grammar.compute_mask()
            assert mask, (grammar.error, tokenizer.decode(token_ids))
            bits = np.unpackbits(
                np.frombuffer(mask, np.uint8), count=len(weights), bitorder="little"
            )
            token_id = rng.choice(len(weights), p=bits * weights / (bits @ weights))
            if token_id == EOS:
                return token_ids
            token_ids.append(int(token_id))
            grammar.accept_tokens(token_ids[-1:])
        return None


def _json_or_text(text):
    try:
        return json.loads(text)
    except ValueError:
        return text
