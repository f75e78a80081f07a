"""How a compiled kernel is called. Triton's own dispatch takes several times as long as the launch."""

from collections.abc import Hashable
from typing import Any

import torch
import triton

from . import tiles


class Launcher:
    """A kernel on one device, with the constants that end its arguments."""

    def __init__(self, kernel: Any, device: torch.device, last_arguments: tuple[Any, ...], **options: Any) -> None:
        self.kernel, self.last_arguments = kernel, last_arguments
        self.options = {"enable_fp_fusion": True, **options}  # Triton 3.9 warns that its default will change
        self.chip, self.index = tiles.card(device), device.index if device.type == "cuda" else None
        self.compiled: dict[Hashable, Any] = {}
        self.current_stream: Any = None  # the driver's, once there is a compiled kernel

    def launch(self, programs: int, arguments: tuple[Any, ...], kind: Hashable) -> None:
        """`kind` stands for all that Triton specialises on. Only the first call of each kind goes through Triton."""
        if self.index is not None and self.index != torch.cuda.current_device():  # where Triton compiles and launches
            with torch.cuda.device(self.index):
                return self.launch(programs, arguments, kind)
        if kernel := self.compiled.get(kind):
            stream = self.current_stream(self.index)
            no_hooks = None, None, None
            kernel.run(
                programs, 1, 1, stream, kernel.function, kernel.packed_metadata, *no_hooks,
                *arguments, *self.last_arguments,
            )  # fmt: skip
            return
        self.check(arguments)
        kernel = self.kernel[(programs,)](*arguments, *self.last_arguments, **self.options)
        if self.chip.is_ptx:  # for AMD, Triton also specialises on the tensors' sizes
            self.current_stream = triton.runtime.driver.active.get_current_stream
            self.compiled[kind] = kernel

    def check(self, arguments: tuple[Any, ...]) -> None:
        """A subclass can refuse a new kind of call here."""
