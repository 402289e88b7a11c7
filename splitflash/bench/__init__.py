"""Holds the benchmarks and the checks of a machine. A benchmark compares its cases in one run."""
