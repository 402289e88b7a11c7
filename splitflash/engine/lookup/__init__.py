"""Lookup drafts, which vLLM calls `ngram`: they are copied from a request's own prompt and answer.

They are chosen on the host, from committed tokens, and reach the model runner in the plan. The
target samples as if there were no drafts, and a draft is accepted if it equals the sample. So
lookups cannot bias sampling, and change no seed's text.
"""
