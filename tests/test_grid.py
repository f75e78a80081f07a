"""The grid travels with the weights, through any tool that handles parameters and buffers."""

import copy
import math
import tracemalloc

import pytest
import torch
from torch.func import functional_call, stack_module_state, vmap
from torch.optim.swa_utils import AveragedModel
from torch.utils._python_dispatch import TorchDispatchMode

from bench.stand_ins import FastKANStandIn
from pukan_triton import PUKAN, PUKANLayer, accelerate, diagnose, pukan
from pukan_triton.back_ends import load
from pukan_triton.back_ends.protocol import PLAIN
from pukan_triton.bases import BASES
from pukan_triton.fitting.least_squares import relative_error

from .accuracy import assert_right, exact_twin

DOMAIN = [(-1.3, 2.1), (101325.1, 101425.7)]
OTHER_GRIDS = {
    "domain": {"domain": DOMAIN},
    "scale": {"scale": 4.3},  # a stale window would show
    "guard": {"guard": 0.5},
    "normalize": {"normalize": False},
    "basis": {"basis": "matern52"},
}


def network(backend="auto", device="cpu", **keywords):
    keywords = {"domain": (0, 1), "hidden_domain": (-2, 2), **keywords}
    return PUKAN([2, 3, 1], 30, init="fan_in", backend=backend, device=device, **keywords)


def inputs(model, rows=20):
    lo, hi = model.layers[0].grid.bounds()
    return (lo + (hi - lo) * torch.rand(rows, 2)).to(model.layers[0].weight)


def by_copy(source, target):
    for own, value in zip(target.state_dict().values(), source.state_dict().values(), strict=True):
        own.copy_(value)
    return target


def by_data(source, target):
    for own, value in zip(*[[*m.parameters(), *m.buffers()] for m in (target, source)], strict=True):
        own.data = value.data.clone()
    return target


def by_averaged_model(source, target, use_buffers=False):
    average = AveragedModel(target, use_buffers=use_buffers)
    for _ in range(2):
        average.update_parameters(source)
    return average


def loading(change):
    def transfer(source, target):
        target.load_state_dict({key: change(value) for key, value in source.state_dict().items()})
        return target

    return transfer


TOOLS = {
    "copy_": by_copy,
    ".data": by_data,
    "functional_call": lambda source, target: lambda x: functional_call(target, source.state_dict(), x),
    "AveragedModel": by_averaged_model,
    "AveragedModel with buffers": lambda source, target: by_averaged_model(source, target, True),
    "federated average": loading(lambda value: torch.stack([value] * 4).mean(0)),
    "double": loading(lambda value: value.double()),
    "lerp": loading(lambda value: value.lerp(value, 0.05)),
}


@pytest.mark.parametrize("tool", TOOLS.values(), ids=TOOLS)
@pytest.mark.parametrize("keywords", OTHER_GRIDS.values(), ids=OTHER_GRIDS)
def test_a_tool_that_moves_tensors_moves_the_function(tool, keywords):
    source, target = network(**keywords), network()
    x = inputs(source)
    assert relative_error(target(x), source(x)) > 0.05  # also fills whatever could go stale
    torch.testing.assert_close(tool(source, target)(x), source(x))


@pytest.mark.parametrize("name", ["domain", "scale", "guard", "normalize"])
def test_kernels_read_the_grid_from_the_buffer(name, backend, device):
    """Through a table that was resolved before the change, as a captured CUDA graph holds one."""
    source, target = (network(backend, device, **keywords).layers[0] for keywords in (OTHER_GRIDS[name], {}))
    x, held = inputs(network(device=device, **OTHER_GRIDS[name])), target.table_for_call()
    target(x), target.load_state_dict(source.state_dict())
    assert torch.equal(load(backend).forward(x, target.weight, None, held, PLAIN), source(x))


@pytest.mark.parametrize("backend", ["reference", "triton"])
def test_code_for_another_basis_gives_nan(backend, device):
    """On a GPU, Python does not see a basis that was changed in place."""
    layer = PUKANLayer(2, 3, backend=backend, device=device)
    held = layer.table_for_call()
    layer.grid_table.copy_(PUKANLayer(2, 3, basis="matern52").grid_table)
    assert load(backend).forward(torch.rand(4, 2, device=device), layer.weight, None, held, PLAIN).isnan().all()


@pytest.mark.parametrize("keywords", OTHER_GRIDS.values(), ids=OTHER_GRIDS)
def test_a_compiled_model_follows_its_buffers_without_recompiling(keywords):
    torch.compiler.reset()
    source, target = network(**keywords), network()
    compiled, x = torch.compile(target, fullgraph=True, backend="aot_eager"), inputs(source)
    compiled(x), by_copy(source, target)
    with torch.compiler.set_stance("fail_on_recompile"):
        torch.testing.assert_close(compiled(x), source(x))


def test_an_ensemble_under_vmap_keeps_each_members_grid():
    members = [network(), network(scale=3, domain=(-1, 2), normalize=False)]
    x = torch.rand(9, 2)
    stacked = vmap(lambda *state: functional_call(members[0], state, x))(*stack_module_state(members))
    torch.testing.assert_close(stacked, torch.stack([member(x) for member in members]))


@pytest.mark.parametrize("basis", BASES)
def test_a_long_moving_average_keeps_the_kind_of_layer_and_reaches_its_grid(basis):
    source, average = network(basis=basis, domain=(-1.3, 2.1)), network(basis=basis)
    for _ in range(400):
        for own, value in zip(average.state_dict().values(), source.state_dict().values(), strict=True):
            own.mul_(0.95).add_(value, alpha=0.05)
    loaded, x = loading(lambda value: value)(average, network()), inputs(source)
    assert loaded.layers[0].basis == basis and relative_error(loaded(x), source(x)) < 1e-3


def test_a_moving_average_that_began_with_an_open_domain_has_the_chosen_one_at_once(backend, device):
    source, x = PUKANLayer(1, 1, backend=backend, device=device), 1990 + 30 * torch.rand(20, 1, device=device)
    average = copy.deepcopy(source).eval()
    y = source(x)
    average.grid_table.lerp_(source.grid_table, 0.002)
    assert relative_error(average(x), y) < 1e-4 and average.domain == pytest.approx(source.domain)


@pytest.mark.parametrize(
    "kinds", [({"basis": "matern12"}, {"basis": "matern52"}), ({}, {"basis": "matern32"}), ({}, {"normalize": False})]
)
@pytest.mark.parametrize("share", [0.5, 0.001])
def test_a_mix_of_two_kinds_of_layer_is_an_error(kinds, share):
    first, second = (network(**keywords) for keywords in kinds)
    mixed = {key: value.lerp(second.state_dict()[key], share) for key, value in first.state_dict().items()}
    with pytest.raises(RuntimeError, match="mix of layers"):
        first.load_state_dict(mixed)
    with pytest.raises(ValueError, match="mix of layers"):
        functional_call(first, mixed, torch.rand(4, 2))


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_every_cast_to_a_half_type_leaves_the_grid_exact(dtype):
    source = network(domain=[(0.1, 0.7), (-1.3, 101325.1)], scale=1.3, guard=1e-12)
    cast, x = copy.deepcopy(source).to(dtype), inputs(source).clamp(max=6e4).to(dtype)
    buffers_cast = copy.deepcopy(cast)
    for buffer in buffers_cast.buffers():  # as FSDP's `buffer_dtype` does
        buffer.data = buffer.to(dtype)
    for model in (
        cast,
        buffers_cast,
        loading(lambda value: value.to(dtype))(source, network().to(dtype)),
        loading(lambda value: value.to(dtype).float())(source, network().to(dtype)),
    ):
        assert model.layers[0].grid == source.layers[0].grid and torch.equal(model(x), cast(x))
        assert copy.deepcopy(model).double().layers[0].grid == source.layers[0].grid


def test_rewriting_the_buffers_between_two_forwards_spoils_no_gradient(backend, device):
    model, x = network(backend, device), torch.rand(9, 2, device=device)
    first = model(x).sum()
    for buffer in model.buffers():  # as DDP does
        buffer.copy_(buffer.clone())
    twice, once = (torch.autograd.grad(y, model.parameters()) for y in (first + model(x).sum(), 2 * model(x).sum()))
    torch.testing.assert_close(twice, once)


@pytest.mark.parametrize("built_on", ["meta", "cpu"])
def test_reset_parameters_restores_the_grid_after_to_empty(built_on, poisoned):
    layer = PUKANLayer(2, 3, basis="matern32", scale=1.3, domain=DOMAIN, device=built_on)
    assert "matern32" in repr(layer)
    layer.to_empty(device="cpu").reset_parameters()
    assert layer.grid == PUKANLayer(2, 3, basis="matern32", scale=1.3, domain=DOMAIN).grid


def test_an_uninitialised_grid_says_what_to_do(poisoned):
    layer = PUKANLayer(2, 3).to_empty(device="cpu")
    with pytest.raises(ValueError, match="reset_parameters"):
        layer(torch.rand(4, 2))


def test_a_checkpoint_can_be_assigned_to_a_layer_on_meta():
    source, target = network(domain=DOMAIN).double(), network(device="meta")
    target.load_state_dict(source.state_dict(), assign=True)
    assert torch.equal(target.to("cpu")(x := inputs(source)), source(x))


def test_a_trainable_domain_is_refused():
    bounds = torch.nn.Parameter(torch.tensor([0.0, 1.0]))
    for domain in (bounds, (bounds[0], 1.0), [bounds, bounds]):
        with pytest.raises(ValueError, match="domain.*trained"):
            PUKANLayer(2, 1, domain=domain)


def test_timestamps_never_pass_through_float32():
    times = 1_700_000_000 + torch.arange(60).unsqueeze(1)
    layer = PUKANLayer(1, 1, init="fan_in").double().fit_domain(times)
    assert layer.domain == (1_700_000_000, 1_700_000_059)
    torch.testing.assert_close(layer.edges(times.flatten().tolist())[:, 0], layer(times.double()))


def test_float32_keeps_a_domain_that_it_cannot_hold_in_one_number(backend, device):
    layer = PUKANLayer(1, 1, domain=(1.7e9 + 30, 1.7e9 + 1000), init="fan_in", backend=backend, device=device)
    x = 1.7e9 + 128 * torch.arange(9.0, device=device).unsqueeze(1)
    assert relative_error(layer(x), exact_twin(layer)(x.double())) < 1e-5


@pytest.mark.parametrize("guard", [1e-30, 1e30])
def test_the_guards_limits_work(guard, backend, device):
    layer = PUKANLayer(1, 1, domain=(0, 1), guard=guard, init="fan_in", backend=backend, device=device)
    x = torch.tensor([[0.5], [1.5], [1.66], [2.0], [1e7]], device=device, requires_grad=True)
    results = [layer(x)]
    for _ in range(3):
        results += torch.autograd.grad(results[-1].sum(), x, create_graph=True)
    assert all(result.isfinite().all() for result in results) and math.isclose(layer.guard, guard, rel_tol=1e-14)
    assert relative_error(results[0], exact_twin(layer)(x.double())) < 1e-4


def test_new_domains_and_sizes_keep_memory_flat():
    layer, x, weight = PUKANLayer(50, 1, 4), torch.rand(2, 50), torch.rand(1, 50, 4)

    def growth(calls):
        for call in calls:
            layer.kernel(x, x[:1].expand(call, 50))
            pukan(x, weight, domain=[(0, call + i) for i in range(50)])
        return tracemalloc.get_traced_memory()[0]

    tracemalloc.start()
    early, late = growth(range(1, 300)), growth(range(300, 600))
    tracemalloc.stop()
    assert late - early < 2**17


class Watch(TorchDispatchMode):
    """Records every tensor that an op makes."""

    def __init__(self):
        super().__init__()
        self.made = []

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        if isinstance(result := op(*args, **kwargs or {}), torch.Tensor):
            self.made.append((result.numel(), result.dtype, result.device.type))
        return result


def test_features_are_differentiable_kernel_calls(backend, device, kernel_calls):
    def derivatives(layer, x):
        x = x.detach().requires_grad_()
        features = layer.features(x)
        (slope,) = torch.autograd.grad(features.square().sum(), x, create_graph=True)
        return features, slope, *torch.autograd.grad(slope.sum() + features.square().sum(), x)

    assert_right(derivatives, PUKANLayer(3, 2, 7, backend=backend, device=device), torch.rand(20, 3, device=device))
    assert (kernel_calls["expand"] and kernel_calls["contract"]) or backend == "reference"  # which has no kernels


class OnDeviceWithoutFloat64(torch.Tensor):
    """Stands for a tensor on MPS."""

    @classmethod
    def __torch_function__(cls, function, types, args=(), kwargs=None):
        result = super().__torch_function__(function, types, args, kwargs)
        if function is torch.Tensor.cpu:
            return result.as_subclass(torch.Tensor)
        assert getattr(result, "dtype", None) is not torch.float64, function
        return result


def test_fit_domain_makes_no_float64_on_the_inputs_device():
    x = 5 + torch.rand(50, 2)
    layer = PUKANLayer(2, 1).fit_domain(x.as_subclass(OnDeviceWithoutFloat64))
    assert layer.domain == PUKANLayer(2, 1).fit_domain(x).domain and layer.grid_table.dtype == torch.float32


@pytest.mark.skipif(not torch.backends.mps.is_available(), reason="needs MPS")
def test_mps():
    x = 5 + torch.rand(50, 2, device="mps")
    assert PUKANLayer(2, 1, device="mps").fit_domain(x)(x).std() > 0
    assert accelerate(FastKANStandIn(4, 3).to("mps")).swapped == [""]


def test_costs_are_linear_in_the_centres():
    features = PUKANLayer(1, 1, 2**16).features(torch.rand(10, 1))
    torch.testing.assert_close(features.sum(-1), torch.ones(10, 1))
    with Watch() as watch:
        (report,) = diagnose(PUKANLayer(2, 1, 2000, domain=(0, 1)), torch.rand(100, 2))
    assert report.condition == math.inf and max(size for size, _, _ in watch.made) < 2000**2
    with pytest.raises(ValueError, match="num_centers.*4096"):
        PUKANLayer(1, 1).refine(2**20)
