"""A few fused ops behind one interface, with a back end chosen once at start-up."""
