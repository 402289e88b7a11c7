"""Benchmarks. Each compares its cases within one run."""
