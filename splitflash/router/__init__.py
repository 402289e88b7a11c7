"""The HTTP API: tokenizing, choosing workers, and turning tokens back into text. No tensors."""
