"""Compare a back end's primitives with the reference's."""

import torch

from pukan_triton import PUKANLayer, back_ends
from pukan_triton.back_ends import reference
from pukan_triton.back_ends.protocol import PLAIN, Wanted, channel_count, highest_order, output_shape
from pukan_triton.bases import BASES
from pukan_triton.bases.knotted import SOFTMAX, WAVES, Bumps, Polynomials, Splines
from pukan_triton.functional import table_of
from pukan_triton.grid import Grid
from pukan_triton.grid.table import GridTable, feature_dtype

from .accuracy import assert_as_accurate

SECOND_ORDER = ((0, 0), (1, 1), (2, 1), (2, 2))  # value, slope and curvature in one direction
FOURTH_ORDER = ((0, 4), (0, 3))
TERMS = [PLAIN, ((0, 1),), ((0, 2), (0, 1)), FOURTH_ORDER, SECOND_ORDER]
ALL = Wanted(True, True, True)


def operands(grid, rows, inputs, outputs, terms, dtype, device="cpu"):
    """x, weight, s and v. Some of x is outside the domain, and none where rounding could change its cell."""
    lo, hi = torch.tensor(grid.domain, dtype=torch.float64).unbind(1)
    last = grid.num_centers - 1
    cell = (torch.rand(rows, inputs, dtype=torch.float64) * 1.4 - 0.2).mul(last).floor()
    x = lo + (hi - lo) * (cell + 0.01 + 0.98 * torch.rand(rows, inputs)) / last
    t = (x.to(dtype) - lo) / (hi - lo) * last
    x = x.where((t - t.round()).abs() > 1e-3, lo)  # a half type can round x onto a centre
    weight = torch.randn(outputs, inputs, grid.num_centers)
    s = None if terms is PLAIN else torch.randn(len(terms), rows, inputs)
    v = torch.randn(channel_count(terms), rows, outputs).view(output_shape(x, weight, s, terms))
    return [None if tensor is None else tensor.to(device, dtype) for tensor in (x, weight, s, v)]


def table_for(grid, x, weight):
    """`grid` may be a table of knots already."""
    if isinstance(grid, GridTable):
        return grid._replace(values=grid.values.to(weight.device, feature_dtype(weight.dtype)))
    return table_of(grid, x.shape[1], weight)


def results(module, x, weight, s, v, grid, terms, wanted=ALL):
    wanted, grid = wanted._replace(s=wanted.s and s is not None), table_for(grid, x, weight)
    gradients = module.gradients(x, weight, s, v, grid, terms, wanted) if any(wanted) else [None] * 3
    return dict(zip(["y", "dx", "dweight", "ds"], [module.forward(x, weight, s, grid, terms), *gradients], strict=True))


def assert_primitives_right(backend, tensors, grid, terms, wanted=ALL):
    got = results(back_ends.load(backend), *tensors, grid, terms, wanted)
    rounded = results(reference, *tensors, grid, terms, wanted)
    exact = results(reference, *[None if t is None else t.double() for t in tensors], grid, terms, wanted)
    # The n-th derivative is a sum of terms of about this size, even where they cancel.
    steepness = 1.0
    if isinstance(grid, Grid):
        steepness = (grid.num_centers - 1) / grid.scale / min(hi - lo for lo, hi in grid.domain)
    unit = max(1.0, steepness) ** highest_order(terms, wanted.x)
    for name, result in got.items():
        if exact[name] is None:
            assert result is None, f"{name} was not asked for"
            continue
        assert result.is_contiguous()
        if result.dtype == torch.float64:
            size = max(exact[name].abs().max().item(), unit)
            torch.testing.assert_close(
                result, exact[name], rtol=0, atol=1e-12 * size, msg=lambda m, n=name: f"{n}: {m}"
            )
        else:
            assert_as_accurate(result, rounded[name], exact[name], name)


def check_triton(device, rows, inputs, outputs, centres, terms=PLAIN, dtype=torch.float32, wanted=ALL, **keywords):
    grid = Grid.create(inputs, centres, domain=[(-1 - i, 2) for i in range(inputs)], **keywords)
    assert_primitives_right("triton", operands(grid, rows, inputs, outputs, terms, dtype, device), grid, terms, wanted)


def layer_with_branch(rows, inputs, outputs, centres, dtype, device):
    """A layer for the Triton kernels, with a base branch and a bias, and its x."""
    keywords = {"base_activation": torch.nn.SiLU(), "bias": True, "backend": "triton", "device": device, "dtype": dtype}
    layer = PUKANLayer(inputs, outputs, centres, domain=(-2, 2), init="fan_in", **keywords)
    torch.nn.init.normal_(layer.bias)
    return layer, torch.randn(rows, inputs, device=device, dtype=dtype)


KNOTTED = [
    *[Splines(degree, forgiving=degree % 2 == 0) for degree in range(1, 6)],
    Bumps(BASES["gaussian"], None),
    Bumps(BASES["matern12"], 1e-12),
    Bumps(BASES["sech2"], 1e-3),
    WAVES,
    Polynomials(5),
    Polynomials(4, in_powers=True),
    SOFTMAX,
]


def knotted_table(basis, inputs, count):
    """Uneven knots, of their own for each input, that suit x in (-1.4, 1.4)."""
    spread = torch.linspace(-1.3, 1.3, basis.row_length(count) if basis.degree else count)
    knots = spread + (torch.rand(inputs, len(spread)) - 0.5) / len(spread)
    if isinstance(basis, Polynomials):
        place = torch.rand(inputs, 2) * 0.1 + torch.tensor([0, 0.6])
        knots = torch.cat([place, torch.randn(inputs, count * basis.terms)], 1)
    elif not basis.degree:
        knots = torch.cat([knots, 1 + torch.rand(inputs, count)], 1)
    return GridTable(knots, basis, count)


def knotted_problem(basis, rows, inputs, outputs, count, terms, dtype, device="cpu"):
    grid = Grid.create(inputs, 1000, domain=(-1, 1))
    x, weight, s, v = operands(grid, rows, inputs, outputs, terms, dtype, device)
    return (x, weight[..., :count].contiguous(), s, v), knotted_table(basis, inputs, count), terms
