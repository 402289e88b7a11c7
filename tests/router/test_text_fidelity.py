"""Ids, streamed text and offsets agree with the `tokenizers` library, reading the same file."""

import itertools
import json

import pytest
import tokenizers

from splitflash.engine.sampling.grammar import Vocabulary
from splitflash.messages import JobOutput, Logprob, LogprobTable
from splitflash.router.api.fragments import encode_fragments
from splitflash.router.api.replies import ReplyBuilder
from splitflash.router.protocol.requests import CompletionRequest
from splitflash.router.text.input_processor import prepare_request
from splitflash.router.text.output_processor import OutputProcessor
from splitflash.router.text.served_model import ServedModel
from splitflash.router.text.tokenizer import Tokenizer
from tests.support import vocabularies
from tests.support.scripted_workers import STATS

LOGPROB = Logprob(-1.0, [], [])
NUM_STRINGS = 10_000
PROMPTS_PER_REQUEST = 125


class Completer:
    """Answers completions with given tokens, through all of the router's handling of text."""

    def __init__(self, folder):
        self.library = tokenizers.Tokenizer.from_file(str(folder / "tokenizer.json"))
        tokenizer = Tokenizer(folder)
        size = self.library.get_vocab_size()
        self.model = ServedModel(
            name="model",
            tokenizer=tokenizer,
            vocabulary=Vocabulary(tokenizer.to_json(), size, tuple(tokenizer.eos_token_ids)),
            default_sampling={},
            default_max_tokens=None,
            max_prompt_tokens=1000,
            max_model_len=2000,
            verification="auto",
        )

    def encode(self, text, add_special_tokens=False):
        return self.library.encode(text, add_special_tokens=add_special_tokens).ids

    def complete(self, prompts, answers, **fields):
        """Return each prompt's ids, and its choice's text, tokens and offsets over all chunks."""
        body = CompletionRequest(prompt=prompts, logprobs=0, **{"ignore_eos": True} | fields)
        request = prepare_request(self.model, body, "test")
        processor = OutputProcessor(request.jobs, body, self.model.tokenizer)
        builder = ReplyBuilder(self.model, request, processor)
        replies = []
        for job, answer in zip(request.jobs, answers, strict=True):
            for output in job_outputs(job, answer):
                delta = processor.process(output)
                if delta and body.stream:
                    replies += map(through_json, builder.chunks(delta))
        if not body.stream:
            replies.append(through_json(builder.whole_reply()))

        results = [
            {"ids": job.prompt_token_ids, "text": "", "tokens": [], "offsets": []}
            for job in request.jobs
        ]
        for choice in (choice for reply in replies for choice in reply["choices"]):
            result = results[choice["index"]]
            result["text"] += choice["text"]
            result["tokens"] += choice["logprobs"]["tokens"]
            result["offsets"] += choice["logprobs"]["text_offset"]
        return results

    def decode(self, earlier_ids, token_ids, skip_special):
        """Return the text of valid tokens, and how many whole characters come before each."""
        prefixes = [
            self.library.decode(earlier_ids + token_ids[:end], skip_special_tokens=skip_special)
            for end in range(len(token_ids) + 1)
        ]
        start = len(prefixes[0])
        # With byte fallback, an incomplete character also hides the ones in its run of bytes.
        lengths = [len(each.rstrip("\ufffd")) - start for each in prefixes]
        return prefixes[-1][start:], list(itertools.accumulate(lengths[:-1], max))


def job_outputs(job, answer):
    table = LogprobTable()
    table.extend([LOGPROB] * (len(job.prompt_token_ids) - 1))
    for step, token_id in enumerate(answer):
        yield JobOutput(
            job.id,
            [token_id],
            finish_reason="length" if step == len(answer) - 1 else None,
            prefill_stats=STATS if step == 0 else None,
            logprobs=[LOGPROB],
            prompt_logprobs=table,
        )


def through_json(reply):
    return json.loads(b"".join(encode_fragments(reply)))


def assert_tokens_are_at_their_offsets(text, tokens, offsets):
    assert offsets == sorted(offsets)
    for token, offset in zip(tokens, offsets, strict=True):
        if token.startswith("bytes:"):
            utf8 = bytes.fromhex(token.removeprefix("bytes:").replace("\\x", ""))
            assert 0 <= text[offset:].encode().find(utf8) < len(text[offset].encode())
        else:
            # SentencePiece adds a space at the start, and after a special token.
            assert text.startswith((token, token.removeprefix(" ")), offset)


def check_strings(completer, strings):
    """Use each string as a prompt and as an answer, under each mix of options in turn."""
    mixes = itertools.cycle(itertools.product([False, True], repeat=4))
    for start in range(0, len(strings), PROMPTS_PER_REQUEST):
        stream, echo, skip_special, sends_ids = next(mixes)
        texts = strings[start : start + PROMPTS_PER_REQUEST]
        all_prompt_ids = [completer.encode(text, add_special_tokens=True) for text in texts]
        assert list(map(completer.model.tokenizer.encode, texts)) == all_prompt_ids
        answers = [completer.encode(text) for text in reversed(texts)]
        options = {"stream": stream, "echo": echo, "skip_special_tokens": skip_special}
        results = completer.complete(all_prompt_ids if sends_ids else texts, answers, **options)

        for prompt, ids, answer, result in zip(
            texts, all_prompt_ids, answers, results, strict=True
        ):
            assert result["ids"] == ids
            echoed_text = ""
            if echo and sends_ids:
                echoed_text, offsets = completer.decode([], ids, skip_special=False)
                assert result["offsets"][: len(ids)] == offsets
            elif echo:
                echoed_text = prompt
                num_added = len(ids) - len(completer.encode(prompt))
                assert result["offsets"][:num_added] == [0] * num_added
                own = slice(num_added, len(ids))
                assert_tokens_are_at_their_offsets(
                    prompt, result["tokens"][own], result["offsets"][own]
                )
            text, offsets = completer.decode(ids, answer, skip_special)
            assert result["text"] == echoed_text + text
            answer_offsets = result["offsets"][len(ids) if echo else 0 :]
            assert answer_offsets == [len(echoed_text) + offset for offset in offsets]


@pytest.fixture(scope="module", params=["byte_level", "sentencepiece"])
def completer(request, tmp_path_factory):
    folder = tmp_path_factory.mktemp(request.param)
    getattr(vocabularies, f"save_{request.param}_tokenizer")(folder)
    return Completer(folder)


def test_ids_text_and_offsets_are_right_for_generated_strings(completer):
    check_strings(completer, vocabularies.generate_strings(NUM_STRINGS))


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize("includes_stop", [False, True])
def test_tokens_that_a_stop_string_cuts_off_point_at_the_end(completer, stream, includes_stop):
    prompt = completer.encode("Hello")
    answer = completer.encode("the 港ñ harbour 港ñ🦜 List")
    fields = {"stop": "港ñ🦜", "stream": stream, "include_stop_str_in_output": includes_stop}
    (result,) = completer.complete([prompt], [answer], **fields)

    whole_text, offsets = completer.decode(prompt, answer, skip_special=True)
    stop_end = whole_text.index(" List")
    text = whole_text[: stop_end if includes_stop else stop_end - 3]
    assert result["text"] == text
    assert result["offsets"] == [min(each, len(text)) for each in offsets if each < stop_end]


@pytest.mark.parametrize("stream", [False, True])
def test_a_token_after_a_broken_character_points_past_its_replacement(completer, stream):
    answer = [*completer.encode("🦜")[:-1], completer.library.token_to_id("I")]
    (result,) = completer.complete(["Hello"], [answer], stream=stream)
    assert result["text"].lstrip() == completer.library.decode(answer)
    assert result["offsets"][-2:] == [result["text"].index(char) for char in "\ufffdI"]


def test_a_final_eos_points_at_the_end(completer):
    answer = completer.encode("the harbour" + vocabularies.EOS)
    (result,) = completer.complete(["Hello"], [answer], ignore_eos=False, echo=True)
    assert result["text"].endswith("harbour")
    assert (result["tokens"][-1], result["offsets"][-1]) == (vocabularies.EOS, len(result["text"]))
