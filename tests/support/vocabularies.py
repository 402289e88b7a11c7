"""Trains small tokenizers of the two usual kinds, and generates text that is hard on them."""

import json
import random

from tokenizers import Tokenizer, decoders, models, normalizers, pre_tokenizers, processors
from tokenizers.trainers import BpeTrainer

BOS = "<s>"
EOS = "</s>"
_COMMON_PIECES = [
    *[
        "the",
        "harbour",
        "List",
        "Hello",
        "it's",
        "a",
        "I",
        "1",
        "23",
        "2024",
        "3.14",
        ".",
        ",",
        ":",
        "-",
        "(",
        ")",
        "café",
        "Grüße",
        "入口",
        "мир",
        "😀",
    ],
    *[" "] * 8,
    *("  ", "\n", "\n\n", "\t", "\r\n"),
]
# The tokenizers are not trained on these, so they spell them byte by byte.
_RARE_PIECES = ["港", "ñ", "🦜", "👩‍🔬", "e\u0301", "\u00a0", "\x00", "ก็"]


def generate_strings(count, special_tokens=(BOS, EOS)):
    rng = random.Random(0)
    pieces = [*_COMMON_PIECES, *_RARE_PIECES, *special_tokens]
    return ["".join(rng.choices(pieces, k=rng.randint(1, 8))) for _ in range(count)]


def save_byte_level_tokenizer(folder):
    """Like SmolLM2's, this splits digits first, which the class in its config would not do."""
    tokenizer = Tokenizer(models.BPE())
    tokenizer.pre_tokenizer = pre_tokenizers.Sequence(
        [pre_tokenizers.Digits(individual_digits=True), pre_tokenizers.ByteLevel(False)]
    )
    tokenizer.post_processor = processors.Sequence([processors.ByteLevel(trim_offsets=True)])
    tokenizer.decoder = decoders.ByteLevel()
    _train(tokenizer, initial_alphabet=pre_tokenizers.ByteLevel.alphabet())
    _save(tokenizer, folder, "GPT2Tokenizer")


def save_sentencepiece_tokenizer(folder):
    """Like Llama 2's, this adds a BOS and a leading space, and has byte fallback."""
    tokenizer = Tokenizer(models.BPE())
    tokenizer.normalizer = normalizers.Sequence(
        [normalizers.Prepend("▁"), normalizers.Replace(" ", "▁")]
    )
    _train(tokenizer)
    trained = json.loads(tokenizer.to_str())["model"]
    symbols = [*trained["vocab"], *(f"<0x{byte:02X}>" for byte in range(256))]
    vocabulary = {symbol: token_id for token_id, symbol in enumerate(symbols)}
    merges = list(map(tuple, trained["merges"]))
    tokenizer.model = models.BPE(vocabulary, merges, byte_fallback=True)
    tokenizer.post_processor = processors.TemplateProcessing(
        f"{BOS} $A", special_tokens=[(BOS, vocabulary[BOS])]
    )
    tokenizer.decoder = decoders.Sequence(
        [
            decoders.Replace("▁", " "),
            decoders.ByteFallback(),
            decoders.Fuse(),
            decoders.Strip(" ", 1),
        ]
    )
    _save(tokenizer, folder, "LlamaTokenizer")


def _train(tokenizer, **options):
    rng = random.Random(0)
    texts = ["".join(rng.choices(_COMMON_PIECES, k=8)) for _ in range(500)]
    trainer = BpeTrainer(vocab_size=400, special_tokens=[BOS, EOS], show_progress=False, **options)
    tokenizer.train_from_iterator(texts, trainer)


def _save(tokenizer, folder, class_name):
    tokenizer.save(str(folder / "tokenizer.json"))
    config = {"tokenizer_class": class_name, "bos_token": BOS, "eos_token": EOS}
    (folder / "tokenizer_config.json").write_text(json.dumps(config))
