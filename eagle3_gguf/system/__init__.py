"""Questions about this machine: how much memory is free, and how many cores it has."""
