"""This package turns structured output, tools and a budget for reasoning into one grammar.

The grammar is in llguidance's dialect of Lark. Each module imports only from those after it:

- `request` builds a request's grammar, and checks that a worker can follow it.
- `answers` has the rules for a schema, a regex, choices or a grammar, which `gbnf` translates.
- `chat` has those for what surrounds the answer in a chat: reasoning, headers and calls.
- `schema_rules` holds JSON schemas to the limits, and `values` writes their rules in each syntax.
- `keywords` says which of a schema's keywords can be enforced, and `integers` enforces a range.
- `lark` collects rules, and spells markup.
"""
