"""These modules make the tiny models and hold the helpers of the tests.

Those that scripts import have type annotations, and import neither pytest nor transformers.
"""
