"""The Muon optimiser (Jordan et al., 2024). torch's own works in bfloat16, which most CPUs only emulate."""

from collections.abc import Mapping

import torch
from torch import Tensor

_MOMENTUM = 0.9
# Odd polynomials that, one after another, take singular values from 0.02 to 1 to near 1.
_POLYNOMIALS = ((4.08, -6.89, 2.93), (3.74, -5.59, 2.30), (2.84, -3.05, 1.20))
_GAIN_RATE = 0.3  # of the matrices' rate


def orthogonalised(matrix: Tensor) -> Tensor:
    if matrix.shape[0] > matrix.shape[1]:
        return orthogonalised(matrix.T).T
    x: Tensor
    gram = matrix @ matrix.T
    bound = gram.norm().sqrt().clamp(min=1e-12)  # on the largest singular value
    x, gram = matrix / bound, gram / bound**2
    for step, (linear, cubic, quintic) in enumerate(_POLYNOMIALS):
        gram = x @ x.T if step else gram
        x = torch.addmm(x, torch.addmm(gram, gram, gram, beta=cubic, alpha=quintic), x, beta=linear)
    return x


class Muon:
    """Matrices move by their orthogonalised momentum, and the norms' gains by its sign."""

    def __init__(self, parameters: Mapping[str, Tensor], momenta: dict[str, Tensor]) -> None:
        """It fills `momenta` and keeps them up to date."""
        self._parameters, self._momenta = parameters, momenta
        for name, weights in parameters.items():
            momenta[name] = momenta.get(name, torch.zeros_like(weights)).to(weights.device)

    @torch.no_grad()
    def step(self, rate: float, decay: float) -> None:
        for name, weights in self._parameters.items():
            if (gradient := weights.grad) is None:
                continue
            ahead = gradient.lerp(self._momenta[name].lerp_(gradient, 1 - _MOMENTUM), _MOMENTUM)
            if weights.ndim == 1:
                weights.sub_(self._momenta[name].sign(), alpha=_GAIN_RATE * rate)
            else:
                stretch = max(1, weights.shape[0] / weights.shape[1]) ** 0.5
                weights.mul_(1 - rate * decay).sub_(orthogonalised(ahead), alpha=rate * stretch)
            weights.grad = None
