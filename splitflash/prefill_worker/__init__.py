"""An engine, and the sending half of a hand-off."""
