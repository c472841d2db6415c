"""Our own ggml graph for drafters, which runs the layers that llama.cpp's graphs cannot express."""
