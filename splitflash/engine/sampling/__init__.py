"""From logits to tokens: drafts, verification, constraints and logprobs."""
