"""Runs a checkpoint with transformers, as an independent source of logits and hidden states."""

import torch


def transformers_pass(folder, tokens):
    """Returns the logits, and the hidden states that enter each layer and the final norm."""
    # The device check imports this module, and runs on machines that lack transformers.
    from transformers import AutoModelForCausalLM

    model = AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32)
    last = []  # transformers gives that state only after the final norm
    model.model.norm.register_forward_pre_hook(lambda _, inputs: last.append(inputs[0]))
    with torch.no_grad():
        output = model(torch.tensor([tokens]), output_hidden_states=True)
    return output.logits[0].numpy(), [state[0].numpy() for state in (*output.hidden_states[:-1], *last)]
