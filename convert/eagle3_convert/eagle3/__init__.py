"""Converts EAGLE-3 drafters, which llama.cpp calls the `eagle3` architecture."""
