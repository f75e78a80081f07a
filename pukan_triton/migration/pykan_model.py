"""A whole pykan model as a plain network: its node scales and biases fold into the layers."""

from typing import Any

import torch
from torch import Tensor, nn

from ..network import PUKAN
from .converted import PrunedNetwork
from .search import Job

_STATE = {"symbolic_fun", "symbolic_enabled", "width", "input_id", "cache_data"}
_STATE |= {"node_scale", "node_bias", "subnode_scale", "subnode_bias"}


def is_pykan_model(module: nn.Module) -> bool:
    """A trimmed copy is not. It keeps its own code, and only its layers are converted."""
    return "act_fun" in module._modules and all(hasattr(module, name) for name in _STATE)


def check_is_sum_network(model: Any) -> None:
    if products := sum(products for _, products in model.width):
        raise ValueError(f"the pykan model has {products} product nodes; only sum networks can be converted")
    for depth, symbolic in enumerate(model.symbolic_fun if model.symbolic_enabled else ()):
        if edges := symbolic.mask.nonzero().tolist():
            output, input_ = edges[0]
            raise ValueError(
                f"the pykan model has fixed symbolic edges, such as ({depth}, {input_}, {output}); "
                "call its unfix_symbolic_all and fit again before converting"
            )


@torch.no_grad()
def plain_network(model: Any, jobs: list[Job], input_width: int | None, fresh: bool) -> nn.Module:
    """`jobs` are those of `model.act_fun`, whose new layers have a bias."""
    for depth, job in enumerate(jobs):
        scale: Tensor = model.node_scale[depth] * model.subnode_scale[depth]
        assert job.new.bias is not None and job.new.base_weight is not None
        job.new.bias.requires_grad_(model.node_bias[depth].requires_grad)
        if not fresh:
            job.new.bias.copy_(model.node_scale[depth] * model.subnode_bias[depth] + model.node_bias[depth])
            job.new.base_weight.mul_(scale.unsqueeze(1))
            job.coefficients = job.coefficients * scale.view(-1, 1, 1)
    # pykan does not record how many inputs it was built for; its last batch may show that.
    columns = model.input_id.tolist()
    leading = columns == list(range(len(columns)))
    widths = [input_width or 0, 0 if model.cache_data is None else model.cache_data.shape[-1]]
    network = (PUKAN if leading and max(widths) <= len(columns) else PrunedNetwork)([1, 1], domain=(0, 1))
    network.layers = nn.ModuleList(job.new for job in jobs)
    network.training = network.layers.training = model.training
    if isinstance(network, PrunedNetwork):
        network.register_buffer(
            "columns", torch.tensor(columns, device=jobs[0].new.weight.device), persistent=not leading
        )
    return network
