"""Which of PyTorch's modes a call runs under. Every private torch flag that the package reads is here."""

import contextlib
import sys
import threading
import warnings
from collections.abc import Callable, Iterator, Sequence
from typing import Any, Literal, cast

import torch
from torch import Tensor, nn
from torch.autograd import forward_ad

Mode = Literal["eager", "traced", "plain ops"]

_ORDINARY = (Tensor, nn.Parameter)
_TRANSFORMS = {"VmapInterpreter": "vmap", "JvpInterpreter": "jvp", "GradInterpreter": "grad"}


def current(*tensors: Tensor | None) -> Mode:
    """How a call on these tensors has to be made.

    "eager": kernels may read the tensors' memory.
    "traced": torch.compile or a dispatch mode records the call, so kernels must run as a registered op.
    "plain ops": only standard ops are right. Through a custom op or Function, torch.func and forward-mode AD
    can give silent zeros, and an exported graph would need this package. See `Transform` for a way round the first.
    """
    try:
        if torch._C._are_functorch_transforms_active() or forward_ad._current_level >= 0:
            return "plain ops"
        if _is_exporting():
            return "plain ops"
        if torch.compiler.is_dynamo_compiling():
            return "traced"
        if depth := torch._C._len_torch_dispatch_stack():
            homes = [type(torch._C._get_dispatch_stack_at(index)).__module__ for index in range(depth)]
            return "plain ops" if "torch.utils.flop_counter" in homes else "traced"  # it counts only ops that it knows
        if torch._C._get_tracing_state():
            return "plain ops"
        if not _are_ordinary(tensors):
            return "plain ops"
    except AttributeError as missing:  # a later torch may drop a private name, and plain ops are right in every mode
        if not torch.compiler.is_dynamo_compiling():
            warnings.warn(f"pukan_triton uses its slower PyTorch reference with this torch: {missing}", stacklevel=1)
        return "plain ops"
    return "eager"


def _are_ordinary(tensors: Sequence[Tensor | None]) -> bool:
    """A zero tensor, such as the gradient of `sgn`, has no memory. Nor has one that outlived a transform."""
    for tensor in tensors:
        if type(tensor) is Tensor:
            if tensor._is_zerotensor() or not torch._C._has_storage(tensor):
                return False
        elif tensor is not None and type(tensor) is not nn.Parameter:
            return False
    return True


def transformed(*tensors: Tensor | None) -> "Transform | Literal['eager', 'plain ops']":
    """Where `current` says "plain ops": the innermost transform of torch.func, if that is the only reason.

    Below the last `jvp`, forward-mode AD is still on but no tensor has a tangent, and the call is "eager" after all.
    """
    try:
        if torch.compiler.is_dynamo_compiling() or is_exported() or torch._C._len_torch_dispatch_stack():
            return "plain ops"
        if torch._C._are_functorch_transforms_active():
            transform = Transform()
            has_subclass = any(type(t) not in _ORDINARY for t in tensors if t is not None)
            return "plain ops" if has_subclass or transform.kind is None else transform
        if forward_ad._current_level < 0 or not _are_ordinary(tensors):
            return "plain ops"
        return "plain ops" if any(_has_tangent(t) for t in tensors if t is not None) else "eager"
    except AttributeError:
        return "plain ops"


def _has_tangent(tensor: Tensor) -> bool:
    may_ask = not (torch.is_inference_mode_enabled() or tensor.is_inference())
    return may_ask and forward_ad.unpack_dual(tensor).tangent is not None


class Transform:
    """The innermost running transform of torch.func, which wraps the tensors that it acts on."""

    def __init__(self) -> None:
        innermost = torch._C._functorch.peek_interpreter_stack()
        self._interpreter: Any = torch._functorch.pyfunctorch.coerce_cinterpreter(innermost)
        self._level, self.kind = innermost.level(), _TRANSFORMS.get(type(self._interpreter).__name__)

    def outside(self) -> contextlib.AbstractContextManager:
        """For a while, only the transforms around this one run."""
        return self._interpreter.lower()

    @property
    def batch_size(self) -> int:
        return self._interpreter.batch_size()

    def unwrapped(self, tensor: Tensor) -> tuple[Tensor, int | None]:
        """The tensor as it is outside, and the axis that `vmap` maps over."""
        if self.kind == "vmap":
            return torch._C._functorch._unwrap_batched(alive(tensor), self._level)
        return torch._C._functorch._unwrap_for_grad(alive(tensor), self._level), None

    def wrapped(self, tensor: Tensor, axis: int = 0) -> Tensor:
        if self.kind == "vmap":
            return torch._C._functorch._add_batch_dim(tensor, axis, self._level)
        return torch._C._functorch._wrap_for_grad(tensor, self._level)

    def maps_over(self, *tensors: Tensor | None) -> bool:
        return self.kind == "vmap" and any(self.unwrapped(t)[1] is not None for t in tensors if t is not None)

    def with_backward(self, results: Sequence[Any], inputs: Sequence[Any], backward: Callable) -> tuple[Any, ...]:
        """The wrapped results, as one autograd node of this transform: `backward(inputs, needs, gradients)`."""
        with torch._functorch.utils.enable_single_level_autograd_function():
            return cast(Any, _TransformNode).apply(list(results), backward, *inputs)


class _TransformNode(torch.autograd.function._SingleLevelFunction):
    @staticmethod
    def forward(ctx: Any, results: list[Any], backward: Callable, *inputs: Any) -> Any:
        ctx.save_for_backward(*inputs)
        ctx.set_materialize_grads(False)
        ctx.rule = backward
        return tuple(results)

    @staticmethod
    def backward(ctx: Any, *grads: Any) -> Any:
        inputs, given = ([None if t is None else alive(t) for t in group] for group in (ctx.saved_tensors, grads))
        return None, None, *ctx.rule(inputs, ctx.needs_input_grad[2:], given)


def alive(tensor: Tensor) -> Tensor:
    """Without the wrappers of transforms that have returned, as `vjp` has when its function is called."""
    while torch._C._functorch.is_dead_tensor_wrapper(tensor):  # type: ignore[attr-defined]
        tensor = torch._C._functorch.unwrap_if_dead(tensor)
    return tensor


def has_values(tensor: Tensor) -> bool:
    """Whether Python can get at the tensor's values: it is not being traced, and is not meta, fake or wrapped."""
    if torch.compiler.is_dynamo_compiling() or type(tensor) not in _ORDINARY:
        return False
    try:
        return tensor.data_ptr() != 0
    except RuntimeError:  # torch.func's wrappers have no memory
        return False


def is_on_host(tensor: Tensor) -> bool:
    """Whether its values can be read at no cost."""
    return has_values(tensor) and tensor.is_cpu


def can_wait_for(tensor: Tensor) -> bool:
    """Whether its values can be fetched now with ordinary ops, even if that means waiting for a device."""
    return has_values(tensor) and current() == "eager" and not is_captured(tensor)


def is_captured(tensor: Tensor) -> bool:
    return tensor.is_cuda and torch.cuda.is_current_stream_capturing()


def engine_wants(node: torch.autograd.graph.Node | None) -> bool:
    """Whether the running backward pass uses the gradient sent to this node.

    `ctx.needs_input_grad` is true for the weights even under `autograd.grad(u, x)`.
    """
    try:
        return node is not None and torch._C._will_engine_execute_node(node)  # type: ignore[attr-defined]
    except (RuntimeError, AttributeError):  # raised for a leaf that `autograd.grad` was asked for
        return True


def constant_when_compiled[Function: Callable](function: Function) -> Function:
    """`torch.compiler.assume_constant_result`, without the second that importing the compiler takes."""
    function._dynamo_marked_constant = True  # type: ignore[attr-defined]
    return function


@constant_when_compiled
def _is_exporting() -> bool:
    """If it traced this call, torch 2.11's compiler would take it for True even when it is not exporting."""
    return torch.compiler.is_exporting()


def is_exported() -> bool:
    """Whether the program is being recorded to run elsewhere, with standard ops alone."""
    return _is_exporting() or torch.jit.is_tracing()


def is_learned(x: Tensor) -> bool:
    """Whether x comes from trained parameters, as opposed to data that may need a gradient, such as a PDE's points."""
    if not x.requires_grad:
        return False
    if current() != "eager":  # the graph is out of sight
        return not x.is_leaf
    if x.is_leaf:  # reentrant checkpointing cuts the graph, and runs the forward pass inside the backward one
        return isinstance(x, nn.Parameter) or is_in_backward()
    todo, seen = [x.grad_fn], {None, x.grad_fn}
    while todo:
        node: Any = todo.pop()
        if isinstance(getattr(node, "variable", None), nn.Parameter):
            return True
        todo += (earlier := {edge for edge, _ in node.next_functions} - seen)
        seen |= earlier
    return False


def bare_apply(function: type[torch.autograd.Function]) -> Callable:
    """`function.apply` for where `current` says "eager", without its microseconds of care for torch.func."""
    return cast(Any, super(torch.autograd.Function, function)).apply


def is_in_backward() -> bool:
    return getattr(torch._C, "_current_graph_task_id", lambda: -1)() != -1


def is_sharded(module: nn.Module) -> bool:
    return getattr(module, "_is_fsdp_managed_module", False)


def running_ddp() -> Any:
    """The DDP wrapper whose forward pass every rank is known to be in; or None."""
    wrapper = getattr(nn.parallel.DistributedDataParallel, "_active_ddp_module", None)
    return None if wrapper is None or is_joined(wrapper) else wrapper


def is_joined(wrapper: Any) -> bool:
    """Under DDP's `join`, some ranks may have finished."""
    return wrapper._join_config.enable


def fixed[Number: (int, float)](number: Number) -> Number:
    """Under torch.compile, turn a symbolic number into a constant that the compiled code is guarded on."""
    if not torch.compiler.is_compiling():
        return number.item() if isinstance(number, Tensor) else number  # as a size is under `torch.jit.trace`
    from torch.fx.experimental.symbolic_shapes import guard_scalar  # slow to import

    return cast(Number, guard_scalar(number))


def has_hooks(module: nn.Module) -> bool:
    """Whether calling the module does more than run its `forward`."""
    own = module._forward_hooks or module._forward_pre_hooks or module._backward_hooks or module._backward_pre_hooks
    return bool(own or nn.modules.module._has_any_global_hook())


def runs_only_forward(module: nn.Module) -> bool:
    """Whether calling the module runs its class's `forward`, uncompiled, and nothing else."""
    return not has_hooks(module) and "forward" not in module.__dict__ and module._compiled_call_impl is None


def has_saved_tensor_hooks() -> bool:
    """As under activation checkpointing and `save_on_cpu`."""
    return torch._C._autograd._top_saved_tensors_default_hooks(True) is not None


def may_be_in_custom_function() -> bool:
    """Whether the `forward` of an autograd Function may be running. Unlike `no_grad`, it turns forward-mode AD off."""
    return not (torch.is_grad_enabled() if torch.compiler.is_dynamo_compiling() else torch._C._is_fwd_grad_enabled())


def without_memory[Subclass: Tensor](kind: type[Subclass], like: Tensor) -> Subclass:
    """An instance of a tensor subclass that has a shape, a dtype and a device, and no values."""
    shape = [int(size) for size in like.shape] if torch._C._get_tracing_state() else like.shape
    return Tensor._make_wrapper_subclass(kind, shape, dtype=like.dtype, device=like.device)


class _Uncompiled:
    """The compiler's stance belongs to the process, so the first thread to enter sets it and the last restores it."""

    def __init__(self) -> None:
        self.lock, self.users, self.stance = threading.Lock(), 0, contextlib.ExitStack()

    def __enter__(self) -> None:
        with self.lock:
            if not self.users and "torch._dynamo" in sys.modules:
                self.stance.enter_context(torch.compiler.set_stance("force_eager"))
            self.users += 1

    def __exit__(self, *error: object) -> None:
        with self.lock:
            self.users -= 1
            if not self.users:
                self.stance.close()


_UNCOMPILED = _Uncompiled()


def uncompiled() -> contextlib.AbstractContextManager[None]:
    """Run compiled modules eagerly: compiled code ignores new hooks, and has no double backward."""
    return _UNCOMPILED


def never_compiled[Function: Callable](function: Function) -> Function:
    """`torch.compiler.disable`, without the second that importing the compiler takes."""
    disabled = torch._disable_dynamo(function)

    def call(*args: Any) -> Any:
        return disabled(*args) if "torch._dynamo" in sys.modules else function(*args)

    return cast(Function, call)


def break_graph(reason: str) -> None:
    torch._dynamo.graph_break(msg=reason)


@contextlib.contextmanager
def evaluating(model: nn.Module) -> Iterator[None]:
    """Eager eval mode for a while; each submodule then gets its own mode back."""
    before = [(module, module.training) for module in model.modules()]
    try:
        model.eval()
        with uncompiled():
            yield
    finally:
        for module, training in before:
            module.training = training


def autocast_dtype(x: Tensor) -> torch.dtype | None:
    """What autocast lowers products to on x's device."""
    kind = "cpu" if x.is_cpu else x.device.type  # the first is a tenth of the time
    return torch.get_autocast_dtype(kind) if kind != "meta" and torch.is_autocast_enabled(kind) else None


def without_autocast(x: Tensor) -> contextlib.AbstractContextManager:
    return contextlib.nullcontext() if autocast_dtype(x) is None else torch.autocast(x.device.type, enabled=False)
