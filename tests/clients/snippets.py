"""Reads the snippets of docs/clients.md, so that the tests run what a reader would copy."""

import re
from pathlib import Path

PAGE = Path(__file__).parents[2] / "docs" / "clients.md"


def read_snippets():
    """Return the one block of code under each heading."""
    snippets = {}
    _, *sections = PAGE.read_text().split("\n## ")
    for section in sections:
        heading, _, text = section.partition("\n")
        (snippets[heading],) = re.findall(r"^```\w+\n(.*?)^```", text, re.DOTALL | re.MULTILINE)
    return snippets


SNIPPETS = read_snippets()
