"""One engine, with no roles. A step is plan (`scheduler`), launch (`runner`) and commit.

Start at `core.py`, which has the loop.
"""
