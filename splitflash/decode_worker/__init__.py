"""An engine, and the receiving half of a hand-off. Given a bare prompt, it prefills it itself."""
