"""Holds the drafters: their interface in `base.py`, a file for each family, and one checkpoint."""
