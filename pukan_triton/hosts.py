"""Fitting into PyTorch code that takes a module for an `nn.Linear`, or looks inside it."""

from typing import Any

from torch import fx, nn


def recorded_whole(module: nn.Module, x: fx.Proxy) -> Any:
    """Under `torch.fx`, the call as one node, like that of one of torch's own layers."""
    tracer: Any = x.tracer
    if not (path := tracer.path_of_module(module)):  # a node can call the root only through an attribute
        vars(module)[path := "itself"] = module
    return tracer.create_proxy("call_module", path, (x,), {})


def adapt_transformers_to(kind: type) -> None:
    """In eval mode an encoder layer hands `linear1.weight` to a fused kernel, unless its activation rules that out."""

    def on_new_child(parent: nn.Module, name: str, child: nn.Module | None) -> None:
        if not isinstance(parent, nn.TransformerEncoderLayer) or child is None:
            return
        if any(isinstance(module, kind) for module in child.modules()):
            parent.activation_relu_or_gelu = 0

    nn.modules.module.register_module_module_registration_hook(on_new_child)
