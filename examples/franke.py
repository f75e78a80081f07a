"""Fit Franke's function from 1000 Halton points with the paper's network."""

import torch
from torch import Tensor

from pukan_triton import PUKAN

PRIMES = (2, 3, 5, 7, 11, 13, 17, 19, 23, 29, 31, 37, 41, 43, 47, 53)


def halton(count: int, dimensions: int = 2) -> Tensor:
    """Each coordinate mirrors the point's index about the radix point, in its own prime base."""
    base = torch.tensor(PRIMES[:dimensions], dtype=torch.float64)
    index = torch.arange(1, count + 1).unsqueeze(1)
    digits = [index // base**place % base / base ** (place + 1) for place in range(count.bit_length())]
    return torch.stack(digits).sum(0).float()


def franke(points: Tensor) -> Tensor:
    x, y = (9 * points).split(1, dim=1)
    return (
        0.75 * torch.exp(-((x - 2) ** 2 + (y - 2) ** 2) / 4)
        + 0.75 * torch.exp(-((x + 1) ** 2) / 49 - (y + 1) / 10)
        + 0.5 * torch.exp(-((x - 7) ** 2 + (y - 3) ** 2) / 4)
        - 0.2 * torch.exp(-((x - 4) ** 2) - (y - 7) ** 2)
    )


def main(seed: int = 0, init: str = "lines") -> float:
    torch.manual_seed(seed)
    device = "cuda" if torch.cuda.is_available() else "cpu"
    x, held_out = halton(1000).to(device), torch.rand(2000, 2).to(device)
    y, model = franke(x), PUKAN([2, 12, 12, 1], init=init, device=device)
    optimiser, best = torch.optim.AdamW(model.parameters(), lr=1e-3), float("inf")
    for step in range(1, 3001):
        optimiser.zero_grad()
        (model(x) - y).square().mean().backward()
        optimiser.step()
        if step % 50 == 0:
            best = min(best, (model(held_out) - franke(held_out)).square().mean().sqrt().item())
    backend = model.layers[0].backend_for(x)  # type: ignore[operator]
    print(f"best validation RMSE {best:.1e} in 3000 steps, on the {backend} back end")
    return best


if __name__ == "__main__":
    main()
