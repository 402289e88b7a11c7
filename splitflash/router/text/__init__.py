"""This package turns a request into jobs, and the jobs' tokens back into text.

`input_processor` is the way in, and `output_processor` is the way out. Neither knows of HTTP or of
workers, so the server, `LLM` and `run-batch` all use them.
"""
