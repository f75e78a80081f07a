"""Layers that run as one autograd node, against the same layers on the reference."""

import contextlib
import copy
import itertools
import weakref
from unittest import mock

import pytest
import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

from pukan_triton import PUKAN, PUKANLayer, derivatives
from pukan_triton.back_ends.triton import sums

from .accuracy import assert_right, assert_sweep_right, value_and_gradients

BRANCHES = [{}, {"bias": True}, {"base_activation": nn.SiLU()}, {"base_activation": nn.functional.silu, "bias": True}]


def network(backend="native", device="cpu", widths=(3, 17, 5, 2), **keywords):
    keywords = keywords or BRANCHES[-1]
    model = PUKAN(widths, 7, domain=(-1, 1), hidden_domain=(-3, 3), init="fan_in", backend=backend, **keywords)
    for layer in model.layers:
        if layer.bias is not None:
            nn.init.normal_(layer.bias)
    return model.to(device)


def data(*rows, device="cpu"):
    return torch.randn(*rows, 3, device=device), torch.randn(*rows, 2, device=device)


def nodes_behind(y):
    found, todo = set(), [y.grad_fn]
    while todo:
        if (node := todo.pop()) is not None and not hasattr(node, "variable"):
            found.add(node)
            todo += [edge for edge, _ in node.next_functions]
    return len(found)


@pytest.mark.parametrize("backend", ["native", "triton"])
@pytest.mark.parametrize("keywords", BRANCHES)
def test_a_network_is_one_node_with_the_right_gradients(backend, device, keywords, poisoned):
    model, (x, v) = network(backend, device, **{"guard": 0.0, **keywords}), data(37, device=device)
    assert nodes_behind(model(x)) == 1
    assert_right(value_and_gradients, model, x, v)
    with torch.no_grad():
        unrecorded = model(x)
    assert torch.equal(unrecorded, model(x))


@pytest.mark.parametrize("backend", ["triton"])
@pytest.mark.parametrize(("limit", "value"), [("MOST_SUMS", 4), ("MOST_SUMMANDS", 150)])
def test_few_split_sums_wait_for_one_launch(limit, value, backend, device, poisoned, monkeypatch):
    launches, add_up = [], sums.add_up
    monkeypatch.setattr(sums, limit, value)
    monkeypatch.setattr(sums, "add_up", lambda waiting: (launches.append(len(waiting)), add_up(waiting)))
    assert_right(value_and_gradients, network(backend, device, (3, 3, 3, 2)), *data(140, device=device))
    assert launches == [4, 2]  # a weight and a base weight for each layer


@pytest.mark.parametrize("rows", [(), (2, 1, 3), (0,), (4, 0)])
def test_leading_dimensions(rows):
    model, (x, v) = network().double(), [tensor.double() for tensor in data(*rows)]
    expected = value_and_gradients(nn.Sequential(*copy.deepcopy(model).layers).apply(on_the_reference), x, v)
    torch.testing.assert_close(value_and_gradients(model, x, v), expected)


def on_the_reference(module):
    module.backend = "reference"


@pytest.mark.parametrize("backend", ["native", "triton"])
@pytest.mark.parametrize("trained", range(9))
def test_any_one_parameter_can_be_trained_alone(trained, backend, device, poisoned):
    def gradient(model, x, v):
        parameter = list(model.requires_grad_(False).parameters())[trained].requires_grad_()
        return torch.autograd.grad(model(x), parameter, v)

    assert_right(
        gradient, network(backend, device, (3, 17 if backend == "native" else 4, 5, 2)), *data(50, device=device)
    )


def test_a_loss_on_the_value_and_two_orders_of_derivative():
    def gradients(model, x, v):
        u = model(x := x.detach().requires_grad_())
        (slope,) = torch.autograd.grad(u, x, v, create_graph=True)
        (curvature,) = torch.autograd.grad(slope[:, 0].sum(), x, create_graph=True)
        return torch.autograd.grad((u * v).sum() + slope.square().sum() + curvature.sum(), [x, *model.parameters()])

    assert_right(gradients, network(), *data(50))


def test_the_parameters_gradients_can_be_differentiated():
    def gradients(model, x, v):
        first = torch.autograd.grad(model(x).square(), list(model.parameters()), v, create_graph=True)
        return torch.autograd.grad(sum(gradient.square().sum() for gradient in first), list(model.parameters()))

    assert_right(gradients, network(), *data(50))


@pytest.mark.filterwarnings("ignore:pukan_triton uses its slower")
def test_batched_and_expanded_cotangents():
    def gradients(model, x, v):
        y, parameters = model(x), list(model.parameters())
        batched = torch.autograd.grad(y, parameters, torch.stack([v, v.flip(0)]), True, is_grads_batched=True)
        return [*batched, *torch.autograd.grad(y.sum(), parameters)]

    assert_right(gradients, network(), *data(50))


@pytest.mark.parametrize(
    "unpack", [torch.clone, lambda saved: saved.t().contiguous().t() if saved.dim() < 3 else saved]
)
def test_saved_tensors_may_come_back_elsewhere(unpack):
    def gradients(model, x, v):
        with torch.autograd.graph.saved_tensors_hooks(torch.detach, unpack):
            return value_and_gradients(model, x, v)

    assert_right(gradients, network(), *data(50))


def test_checkpointing_changes_no_bit():
    model, (x, v) = network(), data(50)
    again = torch.autograd.grad(checkpoint(model, x, use_reentrant=False), list(model.parameters()), v)
    assert all(map(torch.equal, again, torch.autograd.grad(model(x), list(model.parameters()), v)))


def test_checkpointing_where_the_layers_can_be_joined_only_the_second_time():
    model, (x, v) = network(), data(50)
    with model.layers[1].register_forward_hook(lambda *arguments: None):
        y = checkpoint(model, x, use_reentrant=False)
    weight = model.layers[0].weight
    assert torch.equal(*[torch.autograd.grad(output, weight, v)[0] for output in (y, model(x))])


def test_saved_tensor_hooks_keep_nothing_alive():
    x = data(50)[0]
    with torch.autograd.graph.save_on_cpu():
        network()(x)
    alive = weakref.ref(x)
    del x
    assert alive() is None


def test_what_no_gradient_needs_may_be_edited_before_backward():
    def gradients(model, x, v):
        model, x = copy.deepcopy(model), x.clone()
        model.layers[0].requires_grad_(False)
        y = model(x)
        with torch.no_grad():
            x.zero_(), model.layers[0].weight.zero_(), model.layers[-1].bias.zero_()
        return torch.autograd.grad(y, list(model.layers[1:].parameters()), v)

    assert_right(gradients, network(), *data(50))


def test_a_weight_that_is_transposed_in_place_before_backward():
    def gradients(model, x, v):
        model = copy.deepcopy(model)
        y, weight = model(x), model.layers[1].base_weight
        if model.layers[0].backend != "reference":
            weight.data = weight.data.copy_(weight.data.T.clone()).T  # the same values, at the same address
        return torch.autograd.grad(y, model.layers[0].weight, v)

    assert_right(gradients, network(widths=(3, 5, 5, 2)), *data(50))


@pytest.mark.filterwarnings("ignore:Using a non-full backward hook")
def test_an_old_style_backward_hook_gets_the_outputs_gradient():
    model, (x, v), seen = network(), data(50), []
    model.register_backward_hook(lambda module, inputs, outputs: seen.append(outputs[0]))
    model(x).backward(v)
    assert torch.equal(seen[0], v)


def doubled(module, inputs, output):
    return 2 * output if isinstance(module, PUKANLayer | nn.SiLU) else output


def replace_forward(model):
    layer = model.layers[1]
    layer.forward = lambda x: 2 * PUKANLayer.forward(layer, x)


FORWARD = PUKANLayer.forward
EDITS = {
    "a hook": lambda model: model.layers[1].register_forward_hook(doubled),
    "a hook on the activation": lambda model: model.layers[1].base_activation.register_forward_hook(doubled),
    "a global hook": lambda model: nn.modules.module.register_module_forward_hook(doubled),
    "a replaced forward": replace_forward,
    "a patched class": lambda model: mock.patch.object(PUKANLayer, "forward", lambda layer, x: 2 * FORWARD(layer, x)),
    "another module": lambda model: model.layers.insert(1, nn.Tanh()),
    "another activation": lambda model: setattr(model.layers[1], "base_activation", nn.GELU()),
    "a transposed weight": lambda m: setattr(m.layers[1].weight, "data", torch.randn(7, 17, 5).permute(2, 1, 0)),
    "a new scale": lambda model: model.layers[1].load_state_dict(network(scale=0.7).layers[1].state_dict(), False),
}


@pytest.mark.parametrize("edit", EDITS)
def test_an_edit_after_the_first_call_is_followed(edit):
    model, (x, _) = network(base_activation=nn.SiLU()), data(50)
    before = model(x)
    with contextlib.ExitStack() as undo:
        if hasattr(handle := EDITS[edit](model), "__enter__"):
            undo.enter_context(handle)
        after, expected = model(x), x
        for layer in model.layers:
            on_the_reference(layer)
            expected = layer(expected)
    torch.testing.assert_close(after, expected)
    assert not torch.allclose(before, after, atol=1e-3)


def test_a_hidden_layer_with_an_open_domain_sees_its_input():
    model = network()
    model.layers[1] = PUKANLayer(17, 5)
    model(data(50)[0])
    assert model.layers[1].domain_chosen


def test_layers_that_do_not_fit_together_are_an_error():
    model = network()
    model.layers[1] = PUKANLayer(18, 5, domain=(0, 1))
    with pytest.raises(ValueError, match=r"takes \(\*, 18\)"):
        model(data(50)[0])


@pytest.mark.parametrize("grad_mode", [True, False])
@pytest.mark.filterwarnings("ignore:pukan_triton uses its slower")
def test_a_tensor_that_outlived_a_transform(grad_mode):
    model, (x, _), escaped = network(), data(5), []
    torch.func.grad(lambda x: escaped.append(x) or x.sum())(x)
    with torch.set_grad_enabled(grad_mode):
        torch.testing.assert_close(model(escaped[0]), model(x))


def swept(model, x, v, **request):
    result = derivatives(model, x := x.detach().requires_grad_(), **request)
    loss = (result.value * result.laplacian * v).sum() + result.gradient.square().sum()
    return loss, [x, *[parameter for parameter in model.parameters() if parameter.requires_grad]]


def test_a_sweep_through_a_network_has_as_many_nodes_as_through_one_layer():
    x, counts = data(9)[0], set()
    for widths in ((3, 2), (3, 4, 4, 2)):
        counts.add(nodes_behind(derivatives(network(widths=widths, bias=False), x).laplacian))
    assert len(counts) == 1


@pytest.mark.parametrize(
    ("backend", "laplacian", "frozen"),
    [*itertools.product(["native"], [False, True], [None, 0, 1]), ("triton", True, 1)],
)
def test_a_sweeps_gradients_and_their_own_derivatives(backend, laplacian, frozen, device):
    def gradients(model, x, v):
        if model.layers[0].backend == "reference":
            model = nn.Sequential(*model.layers)  # which takes them one by one
        loss, leaves = swept(model, x, v, laplacian=laplacian)
        plain = torch.autograd.grad(loss, leaves, retain_graph=True)
        first = torch.autograd.grad(loss, leaves, create_graph=True)
        return [*plain, *torch.autograd.grad(sum(gradient.square().sum() for gradient in first), leaves)]

    model = network(backend, device, (3, 4, 4, 4, 2), bias=False)
    model.layers[2].weight = model.layers[1].weight
    if frozen is not None:
        model.layers[frozen].requires_grad_(False)
    assert_right(gradients, model, *data(20, device=device))


@pytest.mark.parametrize("backend", ["triton"])
@pytest.mark.parametrize(
    ("inputs", "hidden", "rows", "laplacian"), [(1, 9, 67, False), (4, 2, 9, False), (3, 2, 9, True), (4, 2, 9, True)]
)
def test_whole_jets_pass_from_kernel_to_kernel(inputs, hidden, rows, laplacian, backend, device, poisoned, monkeypatch):
    if inputs < 4 or not laplacian:  # a long sum keeps to the primitives
        monkeypatch.delattr("pukan_triton.back_ends.triton.gradients")
    assert_sweep_right(network(backend, device, (inputs, hidden, 2), bias=False), rows, laplacian=laplacian)


@pytest.mark.parametrize("backend", ["triton"])
def test_a_weight_that_is_replaced_between_a_sweep_and_its_backward_pass(backend, device):
    model, (x, v) = network(backend, device, (3, 4, 2), bias=False), data(9, device=device)
    expected, weight = torch.autograd.grad(*swept(model, x, v)), model.layers[1].weight
    loss, leaves = swept(model, x, v)
    weight.data = weight.detach().mT.contiguous().mT
    torch.testing.assert_close(torch.autograd.grad(loss, leaves), expected, rtol=1e-4, atol=1e-4)
