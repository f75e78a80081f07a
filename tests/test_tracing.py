"""torch.compile, export and the other modes that record a program."""

import pytest
import torch
from torch import nn
from torch.fx.experimental.proxy_tensor import make_fx

from pukan_triton import PUKAN, PUKANLayer, pukan
from pukan_triton.bases import BASES

from .accuracy import value_and_gradients


@pytest.fixture(autouse=True)
def fresh_compiler():
    torch.compiler.reset()


def test_compile_has_no_break_and_runs_the_kernels(backend, device, kernel_calls):
    network = PUKAN([3, 4, 2], 5, base_activation=nn.SiLU(), bias=True, backend=backend, device=device)
    network.fit_domain(torch.rand(9, 3))
    compiled = torch.compile(
        network, fullgraph=True, dynamic=True, backend="aot_eager" if backend == "reference" else "inductor"
    )
    for rows, stance in ((7, "default"), (9, "fail_on_recompile")):
        x, v = torch.rand(rows, 3, device=device), torch.rand(rows, 2, device=device)
        expected = value_and_gradients(network, x, v)
        kernel_calls.clear()
        with torch.compiler.set_stance(stance):
            torch.testing.assert_close(value_and_gradients(compiled, x, v), expected)
        assert backend == "reference" or (len(kernel_calls["forward"]), len(kernel_calls["gradients"])) == (2, 2)


@pytest.mark.parametrize("dynamic", [False, True])
def test_the_functional_form_compiles(dynamic):
    def function(x, weight, scale):
        return pukan(x, weight, basis="matern32", scale=scale, domain=[(0, 1), (-1.0, 2.5)])

    compiled = torch.compile(function, fullgraph=True, dynamic=dynamic, backend="aot_eager")
    for centres, scale in ((5, 1.3), (6, 1.7)):
        arguments = torch.rand(3, 4, 2), torch.randn(3, 2, centres), scale
        torch.testing.assert_close(compiled(*arguments), function(*arguments))


def test_a_compiled_layer_follows_a_new_grid_and_autocast():
    layer, x = PUKANLayer(2, 2), 5 * torch.rand(9, 2)
    compiled = torch.compile(layer, fullgraph=True, backend="aot_eager")
    compiled(x)
    layer.fit_domain(x)
    torch.testing.assert_close(compiled(x), layer(x))
    with torch.autocast("cpu"):
        torch.testing.assert_close(compiled(x), layer(x))


@pytest.mark.parametrize("terms", [[0, 0], [0, 0, 1, 1]])
def test_opcheck(terms):
    plain = len(terms) == 2
    x, weight, s, v = (torch.rand(shape, requires_grad=True) for shape in ((6, 3), (2, 3, 5), (2, 6, 3), (2, 6, 2)))
    s, v = (None, v[0].detach().requires_grad_()) if plain else (s, v)
    call = (PUKANLayer(3, 2, 5).grid_table, "gaussian", "native", terms)
    torch.library.opcheck(torch.ops.pukan_triton.forward, (x, weight, s, *call))
    torch.library.opcheck(torch.ops.pukan_triton.gradients, (x, weight, s, v, *call, [True, True, not plain]))


@pytest.mark.parametrize("strict", [False, True])
def test_export_holds_only_standard_ops(strict):
    network, x = PUKAN([3, 4, 2], 5, init="fan_in"), torch.rand(9, 3)
    program = torch.export.export(network, (x[:4],), dynamic_shapes=({0: torch.export.Dim("rows")},), strict=strict)
    assert "pukan_triton" not in program.graph_module.code
    torch.testing.assert_close(program.module()(x), network(x))


@pytest.mark.parametrize("basis", [name for name in BASES if name not in ("matern12", "matern32")])
def test_onnx_runs_at_another_batch_size(basis, tmp_path):
    import onnxruntime  # not at the top: the GPU check runs this file without it

    network, x = PUKAN([3, 4, 2], 5, basis=basis, init="fan_in").eval(), torch.rand(9, 3)
    x[0, 0] = 1e7
    torch.onnx.export(network, (x[:4],), tmp_path / "kan.onnx", dynamic_shapes=({0: "rows"},), input_names=["x"])
    (y,) = onnxruntime.InferenceSession(tmp_path / "kan.onnx").run(None, {"x": x.numpy()})
    torch.testing.assert_close(torch.from_numpy(y), network(x))


@pytest.mark.parametrize("trace", [lambda model, x: make_fx(model)(x), torch.jit._trace.trace], ids=["make_fx", "jit"])
def test_a_trace_is_the_function_and_not_one_result(trace):
    network, (example, x) = PUKAN([3, 4, 2], 5, init="fan_in"), torch.rand(2, 4, 3)
    torch.testing.assert_close(trace(network, example)(x), network(x))


def test_meta_and_fake_tensors_give_shapes():
    y = PUKAN([3, 4, 2], device="meta", backend="native")(torch.empty(5, 3, device="meta"))
    y.sum().backward()
    with torch._subclasses.FakeTensorMode():
        fake = PUKAN([3, 4, 2])(torch.empty(5, 3))
    assert y.shape == fake.shape == (5, 2) and y.is_meta
