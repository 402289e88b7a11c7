"""What one request may ask for. docs/api.md states these."""

BODY_BYTES = 8 << 20
NESTING = 64
CHOICES = 128  # n
ANSWERS = 2048  # prompts times n
STOPS = 32
STOP_CHARACTERS = 256
TOKEN_LIST = 1024  # entries of stop_token_ids, or of logit_bias
TOP_LOGPROBS = 20
TOOLS = 128
GRAMMAR_BYTES = 128 << 10  # a schema, a regex, a list of choices, or the schemas of forced tools
