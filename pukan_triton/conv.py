"""Convolutions with a curve in place of each weight."""

import copy
from collections.abc import Callable, Sequence
from typing import Any, ClassVar, Self

import torch
import torch.nn.functional as F
from torch import Tensor, fx

from . import hosts, ops
from .basis_layer import BasisLayer
from .functional import formula
from .grid.settings import checked_count
from .layer import PUKANLayer
from .ops.dispatch import MAX_FEATURES

Sizes = int | Sequence[int]

_PADDING_MODES = ("zeros", "reflect", "replicate", "circular")


class PUKANConv(BasisLayer):
    """A convolution from (N, in_channels, *space) to (N, out_channels, *space); N may be left out.

        y[o, p] = sum_c sum_k sum_g weight[o, c, g, k] * psi_g(x[c, p + k])

    The weight is (out_channels, in_channels / groups, num_centers, *kernel_size). Each channel has its own domain.

    Args:
        in_channels, out_channels, kernel_size, stride, padding, dilation, groups, padding_mode: as for `nn.Conv2d`.
            Padding with zeros adds nothing to the sum, whatever the curves are at 0.
        num_centers: G, spread evenly over the domain, ends included.
        layer_keywords: those of `PUKANLayer`, with its defaults. The base branch is a convolution too.
    """

    rank: ClassVar[int]

    def __init__(
        self,
        in_channels: int,
        out_channels: int,
        kernel_size: Sizes,
        stride: Sizes = 1,
        padding: Sizes | str = 0,
        dilation: Sizes = 1,
        groups: int = 1,
        *,
        padding_mode: str = "zeros",
        num_centers: int = 20,
        **layer_keywords: Any,
    ) -> None:
        self.in_channels = checked_count("in_channels", in_channels, 1, MAX_FEATURES)
        self.out_channels = checked_count("out_channels", out_channels, 1, MAX_FEATURES)
        self.groups = checked_count("groups", groups, 1, MAX_FEATURES)
        if in_channels % groups or out_channels % groups:
            raise ValueError(f"groups must divide in_channels and out_channels; got {groups}")
        self.kernel_size, self.stride = self._sizes("kernel_size", kernel_size, 1), self._sizes("stride", stride, 1)
        self.dilation = self._sizes("dilation", dilation, 1)
        self.padding: Any = padding if padding in ("same", "valid") else self._sizes("padding", padding, 0)
        if padding == "same" and max(self.stride) > 1:
            raise ValueError(f'padding="same" needs a stride of 1; got {stride}')
        if padding_mode not in _PADDING_MODES:
            raise ValueError(f"padding_mode must be one of {', '.join(_PADDING_MODES)}; got {padding_mode!r}")
        self.padding_mode = padding_mode
        super().__init__(in_channels, out_channels, num_centers, **layer_keywords)

    def _sizes(self, name: str, value: Any, least: int) -> tuple[int, ...]:
        values = list(value) if isinstance(value, list | tuple) else [value] * self.rank
        if len(values) != self.rank:
            raise ValueError(f"{name} must be one integer or {self.rank}; got {value!r}")
        return tuple(checked_count(name, size, least, MAX_FEATURES) for size in values)

    def forward(self, x: Tensor) -> Tensor:
        if isinstance(x, fx.Proxy):
            return hosts.recorded_whole(self, x)
        self._check_input(x)
        images, padding = x if x.dim() == self.rank + 2 else x.unsqueeze(0), self.padding
        grid = self.table_for_call(None if (data := ops.as_data(images)) is None else data.movedim(1, -1))
        if self.padding_mode != "zeros":
            images, padding = F.pad(images, self._sides(), self.padding_mode), 0
        geometry = self.stride, padding, self.dilation, self.groups

        def edges(z: Tensor) -> Tensor:
            return ops.convolve(z, self.weight, grid, self.backend, *geometry)

        def base_branch(z: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
            convolve = (F.conv1d, F.conv2d, F.conv3d)[self.rank - 1]
            return convolve(z, weight, None if bias is None else bias.flatten(), *geometry)

        bias = None if self.bias is None else self.bias.view(-1, *[1] * self.rank)
        y = formula(images, None, edges, self.base_activation, self.base_weight, bias, base_branch)
        return y if x.dim() == self.rank + 2 else y.squeeze(0)

    def _sides(self) -> list[int]:
        """The padding as `F.pad` takes it, from the last axis."""
        reach = [step * (size - 1) for step, size in zip(self.dilation, self.kernel_size, strict=True)]
        totals = {"same": reach, "valid": [0] * self.rank}.get(self.padding) or [2 * side for side in self.padding]
        return [side for total in reversed(totals) for side in (total // 2, total - total // 2)]

    def _check_input(self, x: Tensor) -> None:
        if not isinstance(x, Tensor):
            raise TypeError(f"x must be a torch.Tensor; got {type(x).__name__}")
        if x.dim() - self.rank not in (1, 2) or x.shape[-1 - self.rank] != self.in_channels:
            expected = f"(N, {self.in_channels}, *) or ({self.in_channels}, *) with {self.rank} more dimensions"
            raise ValueError(f"x has shape {tuple(x.shape)}, but the layer takes {expected}")

    def basis_input(self, x: Tensor) -> Tensor:
        """x with its channels last. `features` has the same layout."""
        self._check_input(x)
        return x.movedim(-1 - self.rank, -1)

    def edges(self, t: Tensor) -> Tensor:
        """Every edge's curve, base branch included, (len(t), out_channels, in_channels / groups, *kernel_size).

        t is one list of points, or (T, in_channels) for one each.
        """
        return self._from_layer(self.as_layer().edges(t).movedim(0, -1)).movedim(2, 0)

    def as_layer(self) -> PUKANLayer:
        """A `PUKANLayer` with the same curves, for tools that take one. Its weights are made from these.

        Its inputs are the channels. Its outputs are those of a channel's group, each with every tap of the kernel.
        """

        def as_edges(weight: Tensor) -> Tensor:
            by_group = weight.flatten(3).unflatten(0, (self.groups, -1))  # (groups, out, in, centres, taps)
            return by_group.permute(1, 4, 0, 2, 3).flatten(0, 1).flatten(1, 2)

        weight, layer = as_edges(self.weight), object.__new__(PUKANLayer)
        vars(layer).update(self.__getstate__(), groups=1, kernel_size=(), out_features=len(weight))
        base_weight = None if self.base_weight is None else as_edges(self.base_weight.unsqueeze(2)).squeeze(2)
        layer._parameters = {"weight": weight, "base_weight": base_weight, "bias": None}  # type: ignore[dict-item]
        return layer

    def _from_layer(self, edges: Tensor) -> Tensor:
        """From `as_layer`'s (outputs, inputs, n) to (out_channels, in_channels / groups, n, *kernel_size)."""
        by_group = edges.unflatten(1, (self.groups, -1)).unflatten(0, (self.out_channels // self.groups, -1))
        return by_group.permute(2, 0, 3, 4, 1).flatten(0, 1).unflatten(3, self.kernel_size)

    @torch.no_grad()
    def refine(self, num_centers: int, x: Tensor | None = None, *, tolerance: float = 1e-2) -> Self:
        """A copy with the same curves. `num_centers`, x and `tolerance` are as for `PUKAN.refine`."""
        layer = self.as_layer()
        if isinstance(self.weight, torch.nn.Parameter):
            layer.weight = torch.nn.Parameter(layer.weight)
        finer = layer.refine(num_centers, None if x is None else self.basis_input(x), tolerance=tolerance)
        twin = copy.deepcopy(self)
        twin.replace_grid(finer.grid, self._from_layer(finer.weight).contiguous())
        return twin

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Any:
        """`to(memory_format=...)` goes by a tensor's rank, so it gets the weight in the shape of an `nn.Conv`'s."""

        def on_merged(tensor: Tensor) -> Tensor:
            if tensor.dim() != self.rank + 3:
                return fn(tensor)
            result = fn(merged := tensor.flatten(1, 2))
            return tensor if result is merged else result.unflatten(1, tensor.shape[1:3])

        return super()._apply(on_merged, recurse)

    def extra_repr(self) -> str:
        names = ("kernel_size", "stride", "padding", "dilation", "groups", "padding_mode")
        return ", ".join([super().extra_repr(), *[f"{name}={getattr(self, name)!r}" for name in names]])


class PUKANConv1d(PUKANConv):
    __doc__, rank = PUKANConv.__doc__, 1


class PUKANConv2d(PUKANConv):
    __doc__, rank = PUKANConv.__doc__, 2


class PUKANConv3d(PUKANConv):
    __doc__, rank = PUKANConv.__doc__, 3
