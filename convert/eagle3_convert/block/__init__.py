"""Converts block drafters (DFlash and DSpark), which llama.cpp calls the `dflash` architecture."""
