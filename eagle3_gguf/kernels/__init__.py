"""This package is a ggml CPU backend on which a pass over a few tokens costs little more than over one."""
