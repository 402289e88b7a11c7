"""Turns settings into workers. Nothing here needs Ray."""
