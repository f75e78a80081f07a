"""Under DDP, the ranks choose domains together, although they may call a layer unequally often or not at all.

They exchange what they have seen only where all of them are sure to be: at the end of DDP's forward pass, and in a
layer's first call since then if DDP itself requires that call. Other calls are put aside until the end.
"""

import torch
from torch import nn
from torch.nn.parallel import DistributedDataParallel

from .. import modes
from . import choosing, ranges
from .module import GridModule
from .notes import notes_for


class _Meeting:
    """A forward hook of the wrapper."""

    def __init__(self, layers: list[GridModule]) -> None:
        self.layers = layers
        for layer in layers:
            layer._set_pause(0)  # DDP is about to give it the first rank's buffers
            _expect_call(layer)

    def __call__(self, wrapper: DistributedDataParallel, *args: object) -> None:
        if torch.is_grad_enabled() and wrapper.require_backward_grad_sync and not modes.is_joined(wrapper):
            _take_in_deferred_calls(self.layers, wrapper.process_group)


def _expect_call(layer: GridModule) -> None:
    notes_for(layer.grid_evidence).all_will_call = any(weight.requires_grad for weight in layer.parameters())


@modes.never_compiled
def _take_in_deferred_calls(all_layers: list[GridModule], group: object) -> None:
    if not (layers := [layer for layer in all_layers if layer._is_choosing()]):
        return
    notes = [notes_for(layer.grid_evidence) for layer in layers]
    own = torch.tensor([[len(note.deferred), note.learned] for note in notes], dtype=torch.float64, device="cpu")
    anywhere = ranges.gathered(own, layers[0].grid_table.device, group).amax(0).bool().tolist()
    for layer, note, (has_calls, learned) in zip(layers, notes, anywhere, strict=True):
        rows = torch.cat([layer.grid_table.new_empty(0, layer.in_features), *note.deferred])
        _expect_call(layer)
        note.deferred.clear()
        if has_calls:
            choosing.take_in(rows, layer.grid_table, layer.grid_evidence, layer.num_centers, learned, group)


def adapt_ddp() -> None:
    """A rank that skips a layer would never learn of the meeting from it, so the wrapper gets its hook when built."""

    def on_new_child(parent: nn.Module, name: str, child: nn.Module | None) -> None:
        if not isinstance(parent, DistributedDataParallel) or child is None:
            return
        if layers := [layer for layer in child.modules() if isinstance(layer, GridModule)]:
            parent.register_forward_hook(_Meeting(layers))

    nn.modules.module.register_module_module_registration_hook(on_new_child)
