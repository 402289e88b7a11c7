"""Sizes a cluster for `splitflash plan`. docs/planning.md describes the method.

`measure.py` runs the user's prompts on one real worker of each role, and sums them up in a
`Profile`. `simulation.py` plays traffic through any topology of such workers, and `search.py` looks
for the smallest that meets the goal. `command.py` ties them together.
"""
