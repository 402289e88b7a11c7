"""Holds the parts that models and drafters are built from. Any family may use any part.

A part is built from its spec and a `Weights`, and computes only with the ops of `Kernels`.
"""
