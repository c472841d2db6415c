"""The global settings of torch that training changes."""

import torch


def seed_torch(seed: int) -> None:
    """Seeds torch's default generators, which initialisation and the loss's sampling draw from."""
    torch.manual_seed(seed)


def set_torch_threads(count: int) -> None:
    torch.set_num_threads(count)
