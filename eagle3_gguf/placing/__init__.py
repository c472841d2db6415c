"""Where the models run: llama.cpp's device flags, and the devices that they name."""
