"""This package finds this machine's free memory and its cores, and mutes one thread's log messages."""
