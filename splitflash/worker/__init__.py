"""What both roles share: jobs on an engine (`base`), sockets (`loop`), and several `ranks`."""
