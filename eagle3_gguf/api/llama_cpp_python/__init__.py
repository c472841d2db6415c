"""Translates the constructor and the methods of llama-cpp-python's `Llama`."""
