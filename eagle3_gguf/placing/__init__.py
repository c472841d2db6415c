"""Where the models run: llama.cpp's device flags, and fitting what they leave open to the free memory."""
