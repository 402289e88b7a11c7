"""What tests share: tiny checkpoints, oracles, an in-process cluster and real servers."""
