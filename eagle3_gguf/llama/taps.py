"""Defines how a drafter names the hidden states that it reads from its target.

Tap n is the input of layer n. The number of layers is a tap too, and stands for the last layer's output.
"""

# This stands for the state that a model hands its MTP head. It must be the only tap.
FINAL_STATE = 1 << 16
