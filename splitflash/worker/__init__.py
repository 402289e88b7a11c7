"""What both roles share: serving jobs on an engine (`base`), and the socket loop (`loop`)."""
