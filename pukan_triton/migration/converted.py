"""The layers that `convert` puts into a model."""

import functools
from collections.abc import Callable, Collection
from typing import Any, cast

import torch
from torch import Tensor, nn

from .. import modes, ops
from ..functional import formula
from ..grid import table
from ..grid.ranges import as_tensor
from ..layer import PUKANLayer
from ..network import PUKAN
from .deferred import Later, deferred


class ConvertedLayer(PUKANLayer):
    """A `PUKANLayer` that takes a checkpoint's number of centres, since each conversion chooses its own."""

    def _prepare_to_load(self, state_dict: dict[str, Any], prefix: str, assign: bool) -> None:
        saved, weight = state_dict.get(prefix + "grid_table"), state_dict.get(prefix + "weight")
        if saved is not None and weight is not None and weight.dim() == 3:
            outputs, inputs, centres = weight.shape
            if (outputs, inputs) == (self.out_features, self.in_features) and centres != self.num_centers:
                self.replace_grid(table.decode(saved, inputs, centres), self.weight.new_zeros(weight.shape))
        super()._prepare_to_load(state_dict, prefix, assign)


class AdaptedLayer(ConvertedLayer):
    """A converted layer that keeps its original's LayerNorm and way of being called."""

    layernorm: nn.Module | None
    flattens: bool
    returns_tuple: bool

    def forward(self, x: Tensor, use_layernorm: bool = True) -> Any:
        norm = self.layernorm if use_layernorm else None
        y = formula(x, norm, self._sum_edges, self.base_activation, self.base_weight, self.bias)
        y = y.reshape(-1, self.out_features) if self.flattens else y
        return (y, *self._by_edge(x, y.dtype)) if self.returns_tuple else y

    def _by_edge(self, x: Tensor, dtype: torch.dtype) -> list[Tensor]:
        """pykan's other results, (rows, O, I) each: every edge's input, its activation, and its curve alone."""
        x = x.reshape(-1, self.in_features)
        shape, grid = (x.shape[0], self.out_features, self.in_features), self.table_for_call()

        def curves(x: Tensor, weight: Tensor, base_weight: Tensor) -> tuple[Tensor, Tensor]:
            alone = torch.einsum("big,oig->boi", ops.features(x, weight, grid, self.backend), weight).to(dtype)
            return alone + (cast(Callable, self.base_activation)(x).unsqueeze(1) * base_weight).to(dtype), alone

        tensors: Any = x, self.weight, self.base_weight
        if modes.current(*tensors) != "eager":
            return [x.unsqueeze(1).expand(shape), *curves(*tensors)]
        later = Later(curves, tensors)
        return [x.unsqueeze(1).expand(shape), *[deferred(later, index, shape, dtype, x.device) for index in range(2)]]

    def basis_input(self, x: Tensor) -> Tensor:
        return x if self.layernorm is None else self.layernorm(x.to(self.weight))


class PrunedNetwork(PUKAN):
    """A pykan model after `prune_input`: it takes the inputs it always took, and reads only `columns`."""

    columns: Tensor

    def forward(self, x: Tensor) -> Tensor:
        return super().forward(x[..., self.columns])

    def fit_domain(self, x: Any) -> PUKAN:
        return super().fit_domain(as_tensor(x)[..., self.columns.cpu()])

    def refine(self, num_centers: int, x: Tensor | None = None, *, tolerance: float = 1e-2) -> PUKAN:
        return super().refine(num_centers, None if x is None else x[..., self.columns], tolerance=tolerance)


def refuse_old_checkpoints(module: nn.Module, old_keys: Collection[str]) -> None:
    """Raise before anything is loaded: under strict=False, the parts that did not change would load alone."""
    module.register_load_state_dict_pre_hook(functools.partial(_refuse, frozenset(old_keys) - set(module.state_dict())))


def _refuse(retired: frozenset[str], module: nn.Module, state_dict: dict[str, Any], prefix: str, *rest: Any) -> None:
    if found := sorted(prefix + key for key in retired if prefix + key in state_dict):
        raise RuntimeError(
            f"this checkpoint holds the original KAN layers ({found[0]!r}), and the model is converted: "
            "load it into the original model, then convert that"
        )
