"""A stack of layers."""

import copy
from collections.abc import Sequence
from typing import Any, cast

import torch
from torch import Tensor, nn

from . import modes, ops
from .fitting.refining import refined
from .grid import Domain
from .grid.ranges import check_unit_domain
from .layer import PUKANLayer


class PUKAN(nn.Module):
    """`PUKANLayer`s of the given widths with nothing between them, as in the paper.

    `domain` is the first layer's and `hidden_domain` the others'. `scale` is one value or one for each layer.
    The other keywords are the layer's. With no `domain`, the first training batch is checked against (0, 1).
    """

    def __init__(
        self,
        widths: Sequence[int],
        num_centers: int = 20,
        *,
        domain: Domain | None = None,
        hidden_domain: Domain | None = None,
        scale: float | Sequence[float | None] | None = None,
        **layer_keywords: Any,
    ) -> None:
        super().__init__()
        if not hasattr(widths, "__len__") or len(widths) < 2:
            raise ValueError(f"widths must list the input width and at least one more; got {widths!r}")
        depth = len(widths) - 1
        scales: Any = list(cast(Any, scale)) if getattr(scale, "ndim", isinstance(scale, Sequence)) else [scale] * depth
        if len(scales) != depth:
            raise ValueError(f"scale must be one value, or one for each of the {depth} layers; got {scale!r}")
        self.layers = nn.ModuleList(
            PUKANLayer(
                widths[k],
                widths[k + 1],
                num_centers,
                domain=hidden_domain if k else domain,
                scale=scales[k],
                **copy.deepcopy(layer_keywords),  # an activation with parameters is not shared
            )
            for k in range(depth)
        )
        # Fitting a domain or loading a checkpoint replaces the grid, and so ends the check.
        self._unchecked_grid = self._layers[0]._set_grid if domain is None else None

    @property
    def _layers(self) -> list[PUKANLayer]:
        return cast(list[PUKANLayer], list(self.layers))

    def forward(self, x: Tensor) -> Tensor:
        self.check_first_batch(x)
        *hidden, last = self.layers
        if modes.autocast_dtype(x.device) is None:
            for layer in hidden:
                x = layer(x)
        elif hidden:
            # A hidden value is the next layer's position on its grid: bfloat16 is off by a tenth of a spacing.
            with modes.without_autocast(x.device):
                if x.dtype in (torch.bfloat16, torch.float16):
                    x = x.to(self._layers[0].weight.dtype)
                for layer in hidden:
                    x = layer(x)
        return last(x)

    def check_first_batch(self, x: Tensor) -> None:
        """With the default domain, raise or warn once if a training batch misses it."""
        if self._unchecked_grid is None and isinstance(x, Tensor):
            return
        ops.check_input(x, self._layers[0].in_features)
        if modes.current(x) != "eager" or (x.is_cuda and torch.cuda.is_current_stream_capturing()):
            return
        if self.training and torch.is_grad_enabled() and x.is_floating_point() and x.numel() and not x.is_meta:
            if self._layers[0]._set_grid is self._unchecked_grid:
                check_unit_domain(x)
            self._unchecked_grid = None

    def fit_domain(self, x: Tensor) -> "PUKAN":
        """Fit the first layer's domain to x. See `PUKANLayer.fit_domain`."""
        self._layers[0].fit_domain(x)
        return self

    def regularization_loss(self, regularize_activation: float = 1.0, regularize_entropy: float = 1.0) -> Tensor:
        """The sum of the layers'."""
        return torch.stack(
            [layer.regularization_loss(regularize_activation, regularize_entropy) for layer in self._layers]
        ).sum()

    def refine(self, num_centers: int, x: Tensor | None = None) -> "PUKAN":
        """A copy on finer grids, with the same output to 1e-3 on the domain and on x; or an error."""
        finer = refined(self._layers, num_centers, x)
        return copy.deepcopy(self, {id(old): new for old, new in zip(self.layers, finer, strict=True)})
