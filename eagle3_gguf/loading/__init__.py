"""Turns an `EngineConfig` into loaded models and a decoder. `load.py` shows the whole."""
