"""These limits bound what one request may ask for. docs/api.md states them."""

from splitflash import messages

MAX_HEADER_BYTES = 64 << 10
MAX_BODY_BYTES = 8 << 20
MAX_JSON_DEPTH = 64
# Parsing, validating or writing JSON holds the GIL, and so takes time from the open streams.
MAX_JSON_CONTAINERS = 1 << 16
MAX_JSON_VALUES = 1 << 18  # A prompt's token ids and unknown fields do not count.
MAX_NUMBER_DIGITS = 400  # Converting a number takes quadratic time. The largest float has 309.

MAX_CHOICES_PER_PROMPT = 128  # This bounds `n`.
MAX_CHOICES_PER_REQUEST = 2048  # This bounds the number of prompts times `n`.
MAX_STOP_STRINGS = 32
MAX_STOP_STRING_CHARS = 256
MAX_LISTED_TOKEN_IDS = 1024  # This bounds `stop_token_ids`, and `logit_bias`.
MAX_TOP_LOGPROBS = messages.MAX_TOP_LOGPROBS
MAX_TOOLS = 128
MAX_METADATA_ENTRIES = 1024  # A reply of the Responses API repeats them.
MAX_COUNTED_TOKENS = 1 << 18  # This bounds what is tokenized, unless a prompt may be longer.
MAX_TEMPLATE_VARIABLES = 1024  # This bounds `chat_template_kwargs`.
# A reply has an entry for each token of each choice, echoed or generated, and one for each of that
# token's top logprobs. lm-evaluation-harness scores prompts with two entries for a token, so any
# batch of its own that fits in a body is under this limit.
MAX_REPLY_ENTRIES = 1 << 24

# This bounds a schema, a regex, a list of choices, a grammar, or all enforced tools' schemas.
MAX_GRAMMAR_BYTES = 128 << 10
# llguidance follows `$ref`s by recursion, and overflows its stack at under 2,000 levels.
MAX_REFERENCE_DEPTH = 1024
MAX_GBNF_RULES_AND_GROUPS = 1024  # It follows those in the same way.
# This is processor time, so that a busy machine refuses no more grammars than an idle one.
MAX_FIRST_MASK_S = 1.0
