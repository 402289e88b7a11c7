"""What one request may ask for. docs/api.md states these."""

BODY_BYTES = 8 << 20
NESTING = 64
CONTAINERS = 1 << 16  # arrays and objects in a body: validating each takes time from the streams
CHOICES = 128  # n
ANSWERS = 2048  # prompts times n
STOPS = 32
STOP_CHARACTERS = 256
TOKEN_LIST = 1024  # entries of stop_token_ids, or of logit_bias
TOP_LOGPROBS = 20
TOOLS = 128
GRAMMAR_BYTES = 128 << 10  # a schema, a regex, a list of choices, or the schemas of forced tools
REFERENCE_LEVELS = 1024  # llguidance follows `$ref`s by recursion, and overflows at under 2,000
FIRST_MASK_S = 1.0  # of processor time, so that a busy machine refuses no more than an idle one
