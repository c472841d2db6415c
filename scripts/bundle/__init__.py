"""The work of `scripts/gpu_bundle`.

`pack.py` runs here. The other modules run on the CUDA machine, and use only Python's standard library.
"""
