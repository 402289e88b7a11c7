"""Tokenizing, chat templates, grammars and output formats."""
