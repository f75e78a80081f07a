"""Users' arrays as checked tensors, and the rows that are held out."""

import numbers
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from .. import modes
from ..fitting.least_squares import on_host
from ..grid.ranges import as_tensor, columns_where

MOST_HELD_OUT = 8192
_FEWEST_ROWS = 20  # below which none can be spared


class Table(NamedTuple):
    x: Tensor
    y: Tensor  # (rows, outputs)

    def rows(self, index: Any) -> "Table":
        return Table(self.x[index], self.y[index])


def first_parameter(model: nn.Module) -> Tensor:
    """Data take its device and dtype."""
    if not isinstance(model, nn.Module):
        raise TypeError(f"model must be a torch.nn.Module; got {type(model).__name__}")
    parameters = list(model.parameters())
    if not parameters:
        raise ValueError("the model has no parameters")
    if wrong := {p.dtype for p in parameters if p.requires_grad} - {torch.float32, torch.float64}:
        raise TypeError(f"least squares need float32 or float64 parameters, not {wrong.pop()}: call model.float()")
    return parameters[0]


def checked_rows(name: str, data: Any, like: Tensor) -> Tensor:
    """As a matrix or more, with the dtype and device of `like`."""
    try:
        given = rows = as_tensor(data)
    except TypeError as error:
        raise TypeError(name + str(error).removeprefix("x")) from None
    if rows.is_complex():
        raise TypeError(f"{name} must be real; got {rows.dtype}")
    if not rows.dim() or not rows.numel():
        raise ValueError(f"{name} must have at least one row and column; got shape {tuple(rows.shape)}")
    rows = rows.detach().to(like.dtype).to(like.device)
    rows = rows.clone() if rows.is_inference() else rows
    check_finite(name, rows)
    if given.itemsize > rows.itemsize:
        _check_rounding(name, on_host(given), rows)
    return rows.unsqueeze(1) if rows.dim() == 1 else rows


def _check_rounding(name: str, exact: Tensor, rounded: Tensor) -> None:
    error, variation = (on_host(rounded) - exact).square().mean(0).sqrt(), spread(exact)
    is_constant = variation < 1e-13 * exact.abs().amax(0)  # but for float64's own rounding
    if ((error > 0.01 * variation) & ~is_constant).any():
        raise ValueError(f"{name} varies too little for {rounded.dtype}: subtract its mean, or call model.double()")


def check_finite(name: str, rows: Tensor) -> None:
    if spoilt := columns_where(~rows.isfinite().reshape(len(rows), -1).all(1)):
        raise ValueError(f"{name} has NaN or infinite values in rows {spoilt}")


def checked_table(model: nn.Module, x: Any, y: Any, prefix: str = "") -> Table:
    like = first_parameter(model)
    x, y = checked_rows(f"{prefix}x", x, like), checked_rows(f"{prefix}y", y, like)
    if len(x) != len(y):
        raise ValueError(
            f"{prefix}x has shape {tuple(x.shape)} and y {tuple(y.shape)}, but they need equally many rows"
        )
    with torch.no_grad(), modes.evaluating(model):
        try:
            output = model(x[:2])
        except (ValueError, RuntimeError) as error:
            raise ValueError(
                f"the model does not take rows of {prefix}x, of shape {tuple(x.shape)}: {error}"
            ) from error
    if not isinstance(output, Tensor):
        raise TypeError(f"the model must return a tensor; got {type(output).__name__}")
    shape = (len(x), *output.shape[1:])
    if [size for size in shape[1:] if size != 1] != [size for size in y.shape[1:] if size != 1]:
        raise ValueError(f"{prefix}y has shape {tuple(y.shape)}, but the model's output has {shape}")
    return Table(x, y.flatten(1))


def shuffled_order(rows: Tensor) -> Tensor:
    """Always the same, so that successive calls on one table hold out the same rows."""
    return torch.randperm(len(rows), generator=torch.Generator().manual_seed(0), device="cpu").to(rows.device)


def split(model: nn.Module, x: Any, y: Any, validation: Any) -> tuple[Table, Table]:
    """The training rows, shuffled, and the validation rows: a share of x and y, or a pair of their own."""
    table = checked_table(model, x, y)
    table = table.rows(shuffled_order(table.x))
    if isinstance(validation, tuple | list) and len(validation) == 2:
        given = checked_table(model, *validation, prefix="the validation ")  # type: ignore[misc]
        return table, given.rows(shuffled_order(given.x))
    share = validation or 0
    if not (isinstance(share, numbers.Real) and 0 <= float(share) < 1):
        raise ValueError(f"validation must be a share from 0 to below 1, a pair (x, y) or None; got {validation!r}")
    rows = len(table.x)
    held_out = (
        min(max(int(float(share) * rows), min(rows // 5, 50)), MOST_HELD_OUT) if share and rows >= _FEWEST_ROWS else 0
    )
    return table.rows(slice(held_out, None)), table.rows(slice(held_out))


def spread(y: Tensor) -> Tensor:
    """Each column's standard deviation; for a constant one its size, or 1."""
    size = y.abs().amax(0)
    size = size.where(size > 0, 1)
    deviation = (y / size).std(0, correction=0)  # dividing first keeps the squares finite
    return size * deviation.where(deviation > torch.finfo(y.dtype).eps, 1)
