"""One layer is a kernel machine: ridge regression with its kernel equals a ridge fit of its weights."""

import torch

from pukan_triton import PUKANLayer


@torch.no_grad()
def main(ridge: float = 1e-4) -> float:
    torch.manual_seed(0)
    layer = PUKANLayer(3, 1, dtype=torch.float64)
    x, new = torch.rand(2, 500, 3, dtype=torch.float64)
    y, expected = (torch.sin(6 * points).sum(1, keepdim=True) for points in (x, new))

    dual = torch.linalg.solve(layer.kernel(x, x) + ridge * torch.eye(len(x), dtype=x.dtype), y)
    by_kernel = layer.kernel(new, x) @ dual

    features = layer.features(x).flatten(1)
    normal = features.T @ features + ridge * torch.eye(features.shape[1], dtype=x.dtype)
    layer.weight.copy_(torch.linalg.solve(normal, features.T @ y).view_as(layer.weight))

    difference = (layer(new) - by_kernel).abs().max().item()
    print(f"test RMSE {(by_kernel - expected).square().mean().sqrt():.1e}; the two fits differ by {difference:.1e}")
    return difference


if __name__ == "__main__":
    main()
