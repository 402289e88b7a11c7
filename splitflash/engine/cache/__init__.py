"""The KV cache: its groups, pools, managers and prefix cache."""
