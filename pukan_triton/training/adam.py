"""First-order steps on small batches, for problems too large for a Jacobian."""

from collections.abc import Sequence

import torch
from torch import Tensor, nn

from .conditions import Condition, random_points, residuals_of

BATCH, BATCHES = 256, 100


class Adam:
    """Adam, with each parameter's rate multiplied by its step size, which is one number or one for each output."""

    def __init__(self, model: nn.Module, sizes: dict[Tensor, Tensor], weights: Tensor) -> None:
        self.model, self.weights = model, weights
        self.sizes = {p: size.to(p).view([-1, *[1] * p.dim()][: p.dim()]) for p, size in sizes.items()}
        self.moves = [torch.zeros_like(parameter) for parameter in sizes]  # what the optimiser sees and updates
        self.optimiser = torch.optim.Adam(self.moves, lr=1, eps=1e-15)

    def step(self, conditions: Sequence[Condition], rate: float) -> None:
        """BATCHES updates."""
        for _ in range(BATCHES):
            residuals = residuals_of(self.model, random_points(conditions, BATCH))
            squares = torch.cat([residual.square().mean(0) for residual in residuals])
            loss = squares @ self.weights.to(squares)
            gradients = torch.autograd.grad(loss, list(self.sizes), materialize_grads=True)
            for move, gradient, size in zip(self.moves, gradients, self.sizes.values(), strict=True):
                move.zero_().grad = gradient * size
            self.optimiser.step()
            with torch.no_grad():
                for (parameter, size), move in zip(self.sizes.items(), self.moves, strict=True):
                    parameter.addcmul_(move, size, value=rate)
