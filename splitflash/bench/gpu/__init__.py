"""`make gpu-check`. All but `serving` runs on random weights, without Ray, NIXL or a network."""
