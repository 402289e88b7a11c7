"""Finds a model's checkpoint, describes it as data, loads its weights and runs it.

`families/` turns a published config into the specs of `spec.py`. `layers/` has the parts that
those specs name, and `transformer.py` puts them together.
"""
