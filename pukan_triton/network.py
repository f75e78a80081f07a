"""A stack of layers."""

import copy
from collections.abc import Sequence
from typing import Any, cast

import torch
from torch import Tensor, fx, nn

from . import hosts, modes, ops, starts
from .fitting.refining import refined
from .functional import stacked
from .grid import Domain, GridTable
from .grid.settings import checked_count
from .layer import PUKANLayer
from .ops.dispatch import MAX_FEATURES


class PUKAN(nn.Module):
    """`PUKANLayer`s of the given widths with nothing between them, as in the paper.

    Args:
        widths: the input's width, and then each layer's output width.
        num_centers: of every edge.
        domain: the first layer's. None lets the first training batches choose it.
        hidden_domain: the other layers'. None gives the outputs of a layer with n inputs (-√n, √n), or with
            `init="paper"` the paper's (0, 1).
        scale: one value, or one for each layer. With None and the default `init`, a first layer of more than four
            inputs gets a wider one than the others.
        layer_keywords: any other keywords of `PUKANLayer`, for every layer.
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
        widths = [checked_count("each of widths", width, 1, MAX_FEATURES) for width in widths]
        depth = len(widths) - 1
        scales: Any = list(cast(Any, scale)) if getattr(scale, "ndim", isinstance(scale, Sequence)) else [scale] * depth
        if len(scales) != depth:
            raise ValueError(f"scale must be one value, or one for each of the {depth} layers; got {scale!r}")
        init, self.layers = layer_keywords.get("init", "lines"), nn.ModuleList()
        if init == "lines" and scales[0] is None:
            scales[0] = starts.first_scale(widths[0], layer_keywords.get("basis", "gaussian"))
        for k in range(depth):
            own_domain = hidden_domain if k else domain
            if k and hidden_domain is None and init != "paper":
                own_domain = (-starts.hidden_reach(widths[k - 1]), starts.hidden_reach(widths[k - 1]))
            keywords = copy.deepcopy(layer_keywords)  # an activation with parameters is not shared
            if init == "lines":  # they are drawn below, once all the domains are known
                keywords["init"] = "paper"
            self.layers.append(
                PUKANLayer(widths[k], widths[k + 1], num_centers, domain=own_domain, scale=scales[k], **keywords)
            )
        grids = [layer._starting_grid for layer in self._layers]
        self._layers[0].set_grid(grids[0], domain_chosen=domain is not None)
        if init == "lines":
            for layer, lines in zip(self._layers, starts.network_lines(grids, widths), strict=True):
                layer.init, layer._lines = init, lines
                layer.reset_parameters()

    def __setstate__(self, state: dict[str, Any]) -> None:
        never_trained = state.pop("_unchecked_grid", None)  # format 1
        super().__setstate__(state)
        if never_trained is not None and never_trained is self._layers[0]._starting_grid:
            self._layers[0].set_grid(never_trained, domain_chosen=False)

    def reset_parameters(self) -> None:
        """Draw new weights for every layer."""
        for layer in self._layers:
            layer.reset_parameters()

    @property
    def widths(self) -> list[int]:
        """The input's width, and then each layer's output width."""
        return [self._layers[0].in_features, *[layer.out_features for layer in self._layers]]

    @property
    def _layers(self) -> list[PUKANLayer]:
        return cast(list[PUKANLayer], list(self.layers))

    def forward(self, x: Tensor) -> Tensor:
        if not isinstance(x, Tensor):
            if isinstance(x, fx.Proxy):
                return hosts.recorded_whole(self, x)
            ops.check_input(x, self._layers[0].in_features)
        if modes.autocast_dtype(x) is None:
            return _through(self._modules["layers"], x)  # a tenth of the time of `self.layers`
        *hidden, last = self.layers
        if hidden:
            # A hidden value is the next layer's position on its grid: bfloat16 is off by a tenth of a spacing.
            with modes.without_autocast(x):
                if x.dtype in (torch.bfloat16, torch.float16):
                    x = x.to(self._layers[0].weight.dtype)
                x = _through(hidden, x)
        return last(x)

    def fit_domain(self, x: Any) -> "PUKAN":
        """Fit the first layer's domain to x. See `PUKANLayer.fit_domain`."""
        self._layers[0].fit_domain(x)
        return self

    def regularization_loss(self, regularize_activation: float = 1.0, regularize_entropy: float = 1.0) -> Tensor:
        """The sum of the layers' losses, each with these `regularize_activation` and `regularize_entropy`."""
        return torch.stack(
            [layer.regularization_loss(regularize_activation, regularize_entropy) for layer in self._layers]
        ).sum()

    def refine(self, num_centers: int, x: Tensor | None = None, *, tolerance: float = 1e-2) -> "PUKAN":
        """A copy on finer grids, with the same output on the domain and on x.

        Args:
            num_centers: the copy's, from the present number up to 4096.
            x: rows on which to keep the output too. Where many lie outside the domain, the copy's reaches them.
            tolerance: the relative RMS error above which this raises. It aims at 1e-3, or at this if it is less.
        """
        finer = refined(self._layers, num_centers, x, tolerance)
        return copy.deepcopy(self, {id(old): new for old, new in zip(self.layers, finer, strict=True)})


def _through(layers: Any, x: Tensor) -> Tensor:
    """Call the layers in turn. Where nothing could tell the difference, they run as one autograd node."""
    may_join = type(x) is Tensor or isinstance(x, ops.StandIn)
    if may_join and modes.current() == "eager" and (joined := _joined(layers)):
        first, later_grids, parameters = joined
        return stacked(x, [first.table_for_call(ops.as_data(x)), *later_grids], parameters, first.backend)
    for layer in layers:
        x = layer(x)
    return x


_STOCK_FORWARD = PUKANLayer.forward


def _joined(layers: Any) -> tuple[PUKANLayer, list[GridTable], list[Any]] | None:
    """The first layer, the others' grids and everyone's parameters; or None if a layer has to be called."""
    first, grids, parameters = None, [], []
    for layer in layers:
        is_stock = type(layer) is PUKANLayer and PUKANLayer.forward is _STOCK_FORWARD and modes.runs_only_forward(layer)
        if not (is_stock and (own := layer._stackable_parameters())):
            return None
        parameters.extend(own)
        if first is None:
            first = layer
        else:
            grids.append(layer.table_for_call())  # this also finds out whether the layer watches its input
            if layer._watching or layer.backend != first.backend:
                return None
    return None if first is None else (first, grids, parameters)
