"""This package splits a chat's answer into reasoning, content and tool calls, as its text arrives.

It does the work of vLLM's reasoning parsers and tool parsers, for every format in `chat_formats`.

- `chat_parser` reads the whole answer.
- `calls` reads the markup and names of tool calls.
- `arguments` reads one call's arguments, and turns them into JSON.
- `patterns` turns a format's markup into regular expressions.
- `scanner` lets all of those read as if the whole text were there already.
- `text_writer` holds back whitespace that may belong to markup.
"""
