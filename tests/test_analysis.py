import math
import re

import matplotlib
import pytest
import torch
from sklearn.datasets import load_diabetes
from torch import nn

from examples.franke import franke, halton
from pukan_triton import PUKAN, PUKANLayer, diagnose, plot_edges, scale_interval
from pukan_triton.back_ends import reference
from pukan_triton.bases import BASES
from pukan_triton.fitting.least_squares import relative_error

from .test_defaults import train

matplotlib.use("agg")


def test_scale_interval():
    assert scale_interval(20) == (1, 2) and scale_interval(20, basis="cubic") == (1, 1)
    assert scale_interval(20, x=halton(1000)) == pytest.approx((1, 1.91), abs=0.01)
    assert scale_interval(20, x=(100 + 5 * halton(1000)).numpy()) == pytest.approx((1, 1.91), abs=0.02)
    assert scale_interval(20, x=5 * halton(1000), domain=(0, 5), basis="matern52") == pytest.approx(
        (1.09, 4.0), abs=0.05
    )
    with pytest.warns(UserWarning, match=r"columns \[1\]"):
        assert scale_interval(20, x=halton(1000) * torch.tensor([1, 0.3])) == (1, 1)


@pytest.mark.parametrize("basis", [name for name in BASES if name != "cubic"])
def test_the_intervals_ends_meet_their_rules(basis):
    x = torch.rand(3000, 1, dtype=torch.float64)
    low, high = scale_interval(12, basis=basis, x=x)
    profile = PUKANLayer(1, 1, 12, basis=basis, scale=low, normalize=False).features(torch.zeros(1))
    assert profile[0, 1] == pytest.approx(1 / math.e, abs=1e-4)
    features = PUKANLayer(1, 1, 12, basis=basis, scale=high, dtype=x.dtype).features(x)[:, 0]
    assert torch.linalg.cond(features) == pytest.approx(3e3, rel=0.05)


def test_a_long_grids_condition_number_is_close_to_the_true_one():
    layer, x = PUKANLayer(1, 1, 600, domain=(0, 1), dtype=torch.float64), torch.rand(20000, 1, dtype=torch.float64)
    assert diagnose(layer, x)[0].condition == pytest.approx(torch.linalg.cond(layer.features(x)[:, 0]).item(), rel=0.3)


def test_features_kernel_and_edges_describe_the_layer():
    layer = PUKANLayer(2, 3, 7, domain=[(0, 1), (-2, 2)], base_activation=nn.SiLU(), init="fan_in")
    x, z = torch.randn(4, 5, 2), torch.randn(6, 2)
    torch.testing.assert_close(layer.features(x), reference.features(x, layer.table_for_call())[0])
    torch.testing.assert_close(layer.kernel(x[0], z), layer.features(x[0]).flatten(1) @ layer.features(z).flatten(1).T)
    torch.testing.assert_close(layer.edges(z).sum(-1), layer(z))
    torch.testing.assert_close(layer.edges(z[:, 0]), layer.edges(z[:, :1].expand(6, 2)))


def test_regularization_loss():
    network = PUKAN([2, 2, 1], 3)
    first, second = network.layers
    first.weight.data = torch.tensor([[1.0, -1], [0, 0]]).unsqueeze(-1) * torch.tensor([-1.5, 0, 1.5]) + 4
    second.weight.data.fill_(7)  # a constant edge costs nothing
    loss = network.regularization_loss(3, 5)
    loss.backward()
    assert loss.item() == pytest.approx(3 * 2 + 5 * math.log(2))
    assert first.weight.grad.isfinite().all() and second.weight.grad.isfinite().all()


@pytest.mark.parametrize(("sizes", "panels"), [((2, 3), 6), ((40, 30), 14)])
def test_plot_edges(sizes, panels):
    layer = PUKANLayer(*sizes, 5)
    layer.weight.data[-1, 0] = torch.arange(5.0)
    figure = plot_edges(layer)
    (strongest,) = [axes for axes in figure.axes if axes.get_title() == f"in 0 → out {sizes[1] - 1}"]
    assert len(figure.axes) == panels and strongest.lines[0].get_ydata().max() > 3


@pytest.mark.parametrize(
    "keywords",
    [
        {},
        {"scale": 1},
        {"normalize": False},
        {"guard": 1e-12},
        {"basis": "matern52"},
        {"basis": "cubic"},
        {"basis": "matern12"},
    ],
    ids=str,
)
def test_refine_keeps_a_layers_function(keywords):
    layer = PUKANLayer(3, 2, 10, domain=[(0, 1), (-2, 2), (5, 6)], bias=True, init="fan_in", **keywords)
    x = torch.rand(500, 3) * torch.tensor([1, 4, 1]) + torch.tensor([0, -2, 5])
    finer = layer.refine(40)
    assert (layer.num_centers, finer.num_centers) == (10, 40) and relative_error(finer(x), layer(x)) < 1.2e-3


def test_refine_keeps_a_trained_network_whose_hidden_values_leave_the_domain():
    network, x = PUKAN([2, 6, 6, 1], 10, init="paper"), halton(500)
    optimiser = torch.optim.AdamW(network.parameters(), 3e-3)
    for _ in range(300):
        optimiser.zero_grad()
        (network(x) - franke(x)).square().mean().backward()
        optimiser.step()
    assert network.layers[0](x).min() < -0.05
    for finer in (network.refine(24), network.refine(24, x)):
        assert [layer.num_centers for layer in finer.layers] == [24] * 3 and relative_error(
            finer(x), network(x)
        ) < 1.2e-3


def test_refine_keeps_the_domain_whatever_x_and_autocast():
    network, x = PUKAN([2, 4, 1], 8, init="fan_in"), torch.rand(500, 2)
    with torch.autocast("cpu"):
        finer = network.refine(40, 0.4 + 0.2 * x)
    assert relative_error(finer(x), network(x)) < 1.2e-3
    with pytest.raises(ValueError, match="bfloat16"):
        network.bfloat16().refine(40, tolerance=1e-3)


def test_diagnose_sees_inside_a_compiled_model():
    compiled, x = torch.compile(PUKAN([2, 3, 1]).eval(), backend="aot_eager"), torch.rand(9, 2)
    with torch.no_grad():
        compiled(x)
    assert len(diagnose(compiled, x)) == 2


def test_refine_raises_where_it_cannot():
    layer = PUKANLayer(2, 2, 20, basis="matern12", scale=0.2)
    with pytest.raises(ValueError, match="only to"):
        layer.refine(22, 3 * torch.randn(500, 2))
    with pytest.raises(ValueError, match="num_centers"):
        layer.refine(10)
    layer.weight.data[0, 0, 0] = math.nan
    with pytest.raises(ValueError, match="NaN"):
        layer.refine(39)


def test_diagnose_reports_what_each_layer_receives():
    network, x = nn.Sequential(nn.BatchNorm1d(2, affine=False), PUKAN([2, 4, 1])), halton(500)
    first, hidden = diagnose(network, 10 + x)
    assert (first.name, first.outside, first.condition) == ("1.layers.0", 1, math.inf) and "fit_domain" in first.problem
    assert hidden.problem is None and network.training and network[0].num_batches_tracked == 0
    layer = PUKANLayer(2, 1).eval()
    (healthy,) = report = diagnose(layer, x)
    assert healthy.condition == pytest.approx(
        torch.linalg.cond(layer.features(x).transpose(0, 1)).max().item(), rel=0.02
    )
    assert (healthy.minimum, healthy.maximum) == (x.min(), x.max()) and "No problem" in str(report)
    assert "NaN" in diagnose(layer, x / 0)[0].problem


def trained(model, x, y, steps=300):
    return train(model, [(x, y)] * steps)


def with_outlier(x):
    return torch.cat([x, torch.full((1, 2), 1e3)])


def lone(**second):
    return nn.Sequential(PUKANLayer(2, 8), PUKANLayer(8, 1, **second))


# Each builds the arguments of `diagnose` from points x in the unit square and targets y.
TROUBLES = {
    "half outside": (lambda x, y: (PUKAN([2, 4, 1], domain=(0, 1)), 2 * x - 1), r"miss the domain.*call fit_domain"),
    "half outside, trained": (
        lambda x, y: (trained(PUKAN([2, 4, 1], domain=(0, 1)), 2 * x, y), 2 * x),
        r"miss the domain.*reset_parameters",
    ),
    "outlier": (lambda x, y: (PUKAN([2, 4, 1], domain=(0, 1e3)), with_outlier(x)), "outliers have stretched"),
    "wide domain": (lambda x, y: (PUKAN([2, 4, 1], domain=(0, 1e3)), x), "fill under"),
    "skew": (lambda x, y: (PUKAN([2, 4, 1]).fit_domain(x**60), x**60), "skewed.*logarithms"),
    "large targets": (lambda x, y: (trained(PUKAN([2, 4, 1]), x, 1e5 + y), x), "standardise the targets"),
    "large targets, given": (lambda x, y: (PUKAN([2, 4, 1]), x, 1e5 * y.numpy()), "standardise the targets"),
    "lone layers": (lambda x, y: (lone(domain=(5, 6)), x), "miss the domain.*this layer's `domain`"),
    "hidden domain": (lambda x, y: (PUKAN([2, 8, 1], init="fan_in", hidden_domain=(5, 6)), x), "`hidden_domain`"),
    "collapse": (lambda x, y: (PUKAN([2, 32, 32, 1], init="paper"), x), 'collapsed.*init="lines"'),
    "narrow scale": (lambda x, y: (PUKANLayer(2, 1, scale=0.3), x), "too narrow.*scale=1"),
    "wide scale": (lambda x, y: (PUKANLayer(2, 1, scale=5), x), "ill-conditioned.*scale=2"),
}


@pytest.mark.parametrize(("arguments", "words"), TROUBLES.values(), ids=TROUBLES)
def test_diagnose_names_the_one_real_cause(arguments, words):
    x = halton(500)
    (problem,) = [layer.problem for layer in diagnose(*arguments(x, franke(x))) if layer.problem]
    assert re.search(words, problem)


def test_diagnose_checks_the_scale_against_the_order_of_derivatives():
    x = halton(500)
    assert "scale=4" in diagnose(PUKAN([2, 1], scale=2), x, order=4)[0].problem
    assert "too rough" in diagnose(PUKAN([2, 1], basis="matern32"), x, order=4)[0].problem
    assert not diagnose(PUKAN([2, 1], scale=4), x, order=4)[0].problem


@pytest.mark.parametrize("build", [lambda: PUKAN([2, 8, 8, 1]), lone], ids=["PUKAN", "lone layers"])
@pytest.mark.parametrize("draw", [torch.rand, torch.randn, lambda *size: torch.randint(5, size).float()])
def test_diagnose_finds_nothing_in_a_healthy_run(build, draw):
    x = with_outlier(draw(500, 2))
    y = x.sin().prod(1, keepdim=True)
    assert "No problem" in str(diagnose(trained(build(), x, y), x, y))


@pytest.mark.parametrize("seed", range(3))
def test_refine_climbs_an_ordinary_ladder(seed):
    torch.manual_seed(seed)
    x, network = 2 * torch.rand(500, 2) - 1, PUKAN([2, 5, 1], 6)
    y = torch.exp(torch.sin(math.pi * x[:, :1]) + x[:, 1:] ** 2)
    for centres in (8, 13, 23):
        own = relative_error(trained(network, x, y)(x), y)
        network, before = network.refine(centres), network(x)
        assert relative_error(network(x), before) < own / 3
    with pytest.raises(ValueError, match="not 1e-09"):
        network.refine(24, tolerance=1e-9)


def test_the_recipe_for_raw_tabular_data():
    x, y = (torch.tensor(array).float() for array in load_diabetes(return_X_y=True, scaled=False))
    x = torch.cat([x, torch.full((len(x), 1), 7.0)], 1)  # a constant column
    train, test = torch.arange(len(x)).split(342)
    model = PUKAN([11, 1], 5).fit_domain(x[train])
    y = ((y - y[train].mean()) / y[train].std()).unsqueeze(1)
    optimiser = torch.optim.AdamW(model.parameters(), 1e-2)
    for _ in range(200):
        optimiser.zero_grad()
        (model(x[train]) - y[train]).square().mean().backward()
        optimiser.step()
    assert 1 - (model(x[test]) - y[test]).square().mean() / y[test].var() > 0.5
