"""This module implements the Muon optimiser (Jordan et al., 2024).

torch's own version works in bfloat16, which most CPUs only emulate.
"""

from collections.abc import Mapping

import torch
from torch import Tensor

_MOMENTUM = 0.9
# Applied in turn, these odd polynomials take any singular value between 0.02 and 1 to near 1.
_POLYNOMIALS = ((4.08, -6.89, 2.93), (3.74, -5.59, 2.30), (2.84, -3.05, 1.20))
_GAIN_RATE = 0.3  # the learning rate of the norms' gains, relative to that of the matrices


def orthogonalised(matrix: Tensor) -> Tensor:
    """Returns the matrix with its singular values moved to near 1, by Newton-Schulz iteration."""
    if matrix.shape[0] > matrix.shape[1]:
        return orthogonalised(matrix.T).T
    x: Tensor
    gram = matrix @ matrix.T
    bound = gram.norm().sqrt().clamp(min=1e-12)  # an upper bound on the largest singular value
    x, gram = matrix / bound, gram / bound**2
    for step, (linear, cubic, quintic) in enumerate(_POLYNOMIALS):
        gram = x @ x.T if step else gram
        x = torch.addmm(x, torch.addmm(gram, gram, gram, beta=cubic, alpha=quintic), x, beta=linear)
    return x


class Muon:
    """An optimiser that moves matrices by their orthogonalised momentum, and norm gains by its sign."""

    def __init__(self, parameters: Mapping[str, Tensor], momenta: dict[str, Tensor]) -> None:
        """Adds any missing entries to `momenta`, which every step then updates in place."""
        self._parameters, self._momenta = parameters, momenta
        for name, weights in parameters.items():
            momenta[name] = momenta.get(name, torch.zeros_like(weights)).to(weights.device)

    @torch.no_grad()
    def step(self, rate: float, decay: float) -> None:
        """Applies the gradients with that learning rate and weight decay, and clears them."""
        for name, weights in self._parameters.items():
            if (gradient := weights.grad) is None:
                continue
            nesterov = gradient.lerp(self._momenta[name].lerp_(gradient, 1 - _MOMENTUM), _MOMENTUM)
            if weights.ndim == 1:
                weights.sub_(self._momenta[name].sign(), alpha=_GAIN_RATE * rate)
            else:
                stretch = max(1, weights.shape[0] / weights.shape[1]) ** 0.5
                weights.mul_(1 - rate * decay).sub_(orthogonalised(nesterov), alpha=rate * stretch)
            weights.grad = None
