"""This package generates without a server: `LLM` from Python, and `run-batch` from a file.

Both use the router's own input and output processing, around one worker in this process.
"""
