"""The fused ops that models and the engine call, and the back ends that implement them.

`interface` states the contracts. `reference`, `cpu` and `triton` are the back ends, and `select`
chooses one of them at start-up.
"""
