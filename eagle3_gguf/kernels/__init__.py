"""This package is a ggml backend whose CPU kernels make a pass over a few tokens cost little more than one."""
