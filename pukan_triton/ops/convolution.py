"""A convolution over each pixel's features. They are made once per pass, for a few images at a time, and never saved.

The features of n images are (n, *space, C, G) in memory, which is a channels-last tensor of C * G channels.
"""

import itertools
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from .. import back_ends, modes
from ..back_ends.protocol import PLAIN, Wanted
from ..grid import GridTable
from . import autograd, dispatch
from .calls import Call, run_gradients
from .registered import call_from

_CHUNK_ON_CPU, _CHUNK_ON_DEVICE = 2**21, 2**26  # features at a time, but always a whole image's
_FOR_X = Wanted(x=True, weight=False, s=False)


class Geometry(NamedTuple):
    stride: list[int]
    padding: list[int]
    dilation: list[int]
    groups: int


def convolve(
    x: Tensor,
    weight: Tensor,
    grid: GridTable,
    backend: str,
    stride: int | Sequence[int] = 1,
    padding: str | int | Sequence[int] = 0,
    dilation: int | Sequence[int] = 1,
    groups: int = 1,
) -> Tensor:
    """x (B, C, *space) with a weight (O, C / groups, G, *kernel). Padding adds nothing to the sum."""
    rank = weight.dim() - 3

    def each(value: Any) -> list[int]:
        values = [value] if isinstance(value, int) else list(value)
        return values * rank if len(values) == 1 else values

    reach = [step * (size - 1) for step, size in zip(each(dilation), weight.shape[3:], strict=True)]
    sides = [(length + 1) // 2 for length in reach] if padding == "same" else 0 if padding == "valid" else padding
    if rank == 1:  # only images have a channels-last layout
        geometry = Geometry([1, *each(stride)], [0, *each(sides)], [1, *each(dilation)], groups)
        y = _convolve(x.unsqueeze(2), weight.unsqueeze(3), grid, backend, geometry).squeeze(2)
    else:
        y = _convolve(x, weight, grid, backend, Geometry(each(stride), each(sides), each(dilation), groups))
    if padding == "same" and any(length % 2 for length in reach):  # an even kernel has its extra padding at the end
        return F.pad(y, [crop for length in reversed(reach) for crop in (-(length % 2), 0)])
    return y


def _convolve(x: Tensor, weight: Tensor, grid: GridTable, backend: str, geometry: Geometry) -> Tensor:
    pixels, like = x.movedim(1, -1), dispatch.weight_like(weight, x.shape[1], weight.shape[2])
    mode = modes.current(x, weight, grid.values)
    if mode == "plain ops" or not x.numel():
        return _on_features(dispatch.features(pixels, like, grid, backend), _contiguous(weight), geometry).contiguous()
    call, dtype = dispatch.checked_call(pixels, like, grid, PLAIN, backend)
    settings = (call.grid.values, call.grid.basis.name, call.backend, *geometry)
    return (_forward_op if mode == "traced" else _Convolution.apply)(x, weight.to(dtype), *settings)


def _on_features(features: Tensor, weight: Tensor, geometry: Geometry) -> Tensor:
    """The definition, given features (B, *space, C, G) and a weight (O, C / groups * G, *kernel)."""
    convolution = F.conv2d if weight.dim() == 4 else F.conv3d
    return convolution(features.flatten(-2).movedim(-1, 1), weight, None, *geometry)


def _opened(weight: Tensor, values: Tensor, basis: str, backend: str, *geometry: Any) -> tuple[Call, Geometry]:
    return call_from(weight, values, basis, backend, list(*PLAIN)), Geometry(*geometry)


def _chunks(x: Tensor, per_pixel: int) -> Iterator[tuple[slice, Tensor]]:
    """Some images, and their pixels as rows. That many values will be kept for each pixel."""
    pixels = x.movedim(1, -1)
    step = max(1, (_CHUNK_ON_CPU if x.is_cpu else _CHUNK_ON_DEVICE) // (x[0, 0].numel() * per_pixel))
    for start in range(0, len(x), step):
        yield slice(start, start + step), pixels[start : start + step].reshape(-1, x.shape[1])


def _feature_chunks(x: Tensor, weight: Tensor) -> Iterator[tuple[slice, Tensor, Tensor]]:
    """The same, with room for their features."""
    room, count = None, weight.shape[2]
    for images, rows in _chunks(x, x.shape[1] * count):
        if room is None:
            room = weight.new_empty(*rows.shape, count)
        yield images, rows, room[: len(rows)].view(-1, *x.shape[2:], x.shape[1], count)


def _expand(rows: Tensor, call: Call, features: Tensor) -> None:
    back_ends.load(call.backend).expand(rows, None, call.grid, PLAIN, features.view(1, *rows.shape, -1))


def _channels_last(weight: Tensor) -> Tensor:
    """Once here, and not in each chunk's convolution. `contiguous` would leave odd strides on axes of size 1, and
    torch's backward pass would then take the weight for one that is not channels-last."""
    layout = torch.channels_last if weight.dim() == 5 else torch.channels_last_3d
    return weight.flatten(1, 2).clone(memory_format=layout)


def _contiguous(weight: Tensor) -> Tensor:
    """For the same reason, on paths that may run under `vmap`, which has no channels-last copy."""
    return weight.flatten(1, 2).clone(memory_format=torch.contiguous_format)


def _empty_output(x: Tensor, weight: Tensor, *settings: Any) -> Tensor:
    """Channels last if x or the weight is, as with `nn.Conv2d`."""
    stride, padding, dilation, _ = settings[-4:]
    axes = zip(x.shape[2:], weight.shape[3:], stride, padding, dilation, strict=True)
    space = [(size + 2 * pad - gap * (taps - 1) - 1) // step + 1 for size, taps, step, pad, gap in axes]
    if any(size < 1 for size in space):
        raise ValueError(f"x has shape {tuple(x.shape)}, which with its padding is smaller than the kernel")
    last = torch.channels_last if x.dim() == 4 else torch.channels_last_3d
    is_last = x.is_contiguous(memory_format=last) and not x.is_contiguous()
    layout = last if is_last or weight.stride(2) == 1 < weight.stride(-1) else torch.contiguous_format
    return torch.empty((x.shape[0], weight.shape[0], *space), dtype=weight.dtype, device=x.device, memory_format=layout)


def _forward(x: Tensor, weight: Tensor, *settings: Any) -> Tensor:
    (call, geometry), y = _opened(weight, *settings), _empty_output(x, weight, *settings)
    flat_weight = _channels_last(weight)
    with modes.without_autocast(x):
        for images, rows, features in _feature_chunks(x, weight):
            _expand(rows, call, features)
            y[images] = _on_features(features, flat_weight, geometry)
    return y


def _empty_gradients(x: Tensor, weight: Tensor, v: Tensor, wanted: list[bool], *settings: Any) -> tuple[Tensor, Tensor]:
    """An op returns only tensors, so one that is not wanted has no elements."""
    return torch.empty_like(x) if wanted[0] else x.new_empty(0), weight.new_empty(weight.shape if wanted[1] else 0)


def _gradients(x: Tensor, weight: Tensor, v: Tensor, wanted: list[bool], *settings: Any) -> tuple[Tensor, Tensor]:
    (call, geometry), (dx, dweight) = _opened(weight, *settings), _empty_gradients(x, weight, v, wanted)
    method, total = _as_a_layer if _suits_a_layer(x, weight, geometry) else _by_convolution, None
    for images, slopes, summand in method(
        x, weight, v.to(weight.dtype), Wanted(wanted[0], wanted[1], False), call, geometry
    ):
        if wanted[0]:
            dx.movedim(1, -1)[images] = slopes.view(-1, *x.shape[2:], x.shape[1])
        if wanted[1]:
            total = summand.to(call.grid.values.dtype) if total is None else total.add_(summand)
    return dx, dweight if total is None else dweight.copy_(total)


def _suits_a_layer(x: Tensor, weight: Tensor, geometry: Geometry) -> bool:
    is_dense = geometry.groups == 1 and max(geometry.stride) == 1
    features, outputs = weight.shape[1:3].numel(), len(weight) * weight.shape[3:].numel()
    repays_copying_v = features >= min(128, outputs / 2)
    return x.is_cpu and weight.itemsize >= 4 and is_dense and repays_copying_v


# Two ways to each chunk's images, its dx as rows, and its summand of the weight's gradient.
_Pieces = Iterator[tuple[slice, Any, Any]]


def _by_convolution(x: Tensor, weight: Tensor, v: Tensor, wanted: Wanted, call: Call, geometry: Geometry) -> _Pieces:
    (*steps, groups), flat_weight = geometry, _channels_last(weight)
    for images, rows, features in _feature_chunks(x, weight):
        if wanted.weight:
            _expand(rows, call, features)
        as_image, slopes = features.flatten(-2).movedim(-1, 1), None
        z, summand, _ = torch.ops.aten.convolution_backward(
            v[images], as_image, flat_weight, None, *steps, False, [0] * (x.dim() - 2), groups, wanted
        )
        if wanted.x:
            z = z.movedim(1, -1).reshape(1, *rows.shape, -1)
            slopes = back_ends.load(call.backend).contract(rows, None, z, call.grid, PLAIN, _FOR_X)[0]
        yield images, slopes, summand.unflatten(1, weight.shape[1:3]) if wanted.weight else None


def _as_a_layer(x: Tensor, weight: Tensor, v: Tensor, wanted: Wanted, call: Call, geometry: Geometry) -> _Pieces:
    """Each pixel is a row of a plain layer, whose outputs are what it sends through each tap of the kernel.

    The fused kernels then need no stored features, and beat torch's channels-last backward pass on the CPU.
    """
    taps, rank = weight.shape[3:], weight.dim() - 3
    tap_axes, first_axes = tuple(range(3, 3 + rank)), tuple(range(rank))
    # A pixel meets v through the taps in reverse order.
    by_tap = weight.flip(tap_axes).movedim(tap_axes, first_axes).contiguous()  # (*taps, O, C, G)
    reaches = [gap * (count - 1) for gap, count in zip(geometry.dilation, taps, strict=True)]
    sides = [reach - pad for reach, pad in zip(reaches, geometry.padding, strict=True)]
    for images, rows in _chunks(x, taps.numel() * len(weight)):
        padded = F.pad(v[images].movedim(1, -1), [0, 0, *[side for side in reversed(sides) for _ in range(2)]])
        for axis, (reach, gap) in enumerate(zip(reaches, geometry.dilation, strict=True), 1):
            padded = padded.unfold(axis, reach + 1, 1)[..., ::gap]
        met = padded.movedim(1 + rank, -1).reshape(len(rows), -1)  # from (images, *space, O, *taps)
        slopes, summand, _ = run_gradients(rows, by_tap.flatten(0, rank), None, met, call, wanted)
        if summand is not None:
            summand = summand.view(by_tap.shape).movedim(first_axes, tap_axes).flip(tap_axes)
        yield images, slopes, summand


def _save(ctx: Any, inputs: Any, output: Any = None) -> None:
    ctx.save_for_backward(*inputs[:2])
    ctx.settings = inputs[2:]


def _backward(ctx: Any, v: Tensor) -> tuple[Tensor | None, ...]:
    (x, weight), wanted = ctx.saved_tensors, list(ctx.needs_input_grad[:2])
    mode, for_settings = modes.current(x, weight, v), [None] * len(ctx.settings)
    if torch.is_grad_enabled() or mode == "plain ops":  # higher derivatives go through stored features
        (call, geometry), is_recorded = _opened(weight, *ctx.settings), torch.is_grad_enabled()
        with torch.enable_grad(), modes.without_autocast(x):
            x, weight = x.view_as(x), weight.view_as(weight)  # one of them may be made from the other
            pixels = x.movedim(1, -1)
            features = autograd.features(pixels.reshape(-1, x.shape[1]), call, weight.dtype).view(*pixels.shape, -1)
            y = _on_features(features, _contiguous(weight), geometry)
        inputs = list(itertools.compress((x, weight), wanted))
        gradients: Any = iter(torch.autograd.grad(y, inputs, v, create_graph=is_recorded))
        return *[next(gradients) if want else None for want in wanted], *for_settings
    gradients = (_gradients_op if mode == "traced" else _gradients)(x, weight, v, wanted, *ctx.settings)
    return *[gradient if want else None for gradient, want in zip(gradients, wanted, strict=True)], *for_settings


class _Convolution(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, *inputs: Any) -> Tensor:
        _save(ctx, inputs)
        return _forward(*inputs)

    backward = staticmethod(_backward)  # type: ignore[assignment]


_SETTINGS = "Tensor table, str basis, str backend, int[] stride, int[] padding, int[] dilation, int groups"
_forward_op = torch.library.custom_op(
    "pukan_triton::convolve", _forward, mutates_args=(), schema=f"(Tensor x, Tensor weight, {_SETTINGS}) -> Tensor"
)
_gradients_op = torch.library.custom_op(
    "pukan_triton::convolve_gradients",
    _gradients,
    mutates_args=(),
    schema=f"(Tensor x, Tensor weight, Tensor v, bool[] wanted, {_SETTINGS}) -> (Tensor, Tensor)",
)
_forward_op.register_fake(_empty_output)
_gradients_op.register_fake(_empty_gradients)
_forward_op.register_autograd(_backward, setup_context=_save)
