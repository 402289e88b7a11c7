"""The checks that `make gpu-check` runs, on random weights and without a network.

Only the `serving` part needs Ray and NIXL. The others must import little besides torch and triton,
since GPU machines often have no way to install more.
"""
