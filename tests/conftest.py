import collections
import importlib.util
import os
import types

import pytest
import torch

if not torch.cuda.is_available():
    os.environ.setdefault("TRITON_INTERPRET", "1")  # Triton reads it when a kernel is defined

from pukan_triton import back_ends, ops


def pytest_addoption(parser):
    parser.addoption("--triton-share", metavar="K/N", help="run only every N-th test of the Triton back end, from K")


def pytest_collection_modifyitems(config, items):
    if share := config.getoption("--triton-share"):
        first, step = map(int, share.split("/"))
        items[:] = [item for item in items if _runs_on_the_gpu(item)][first::step]


def _runs_on_the_gpu(item):
    parameters = item.callspec.params if hasattr(item, "callspec") else {}
    return parameters.get("backend") == "triton" or item.get_closest_marker("gpu")


@pytest.fixture(autouse=True, scope="session")
def quicker_interpreter():
    """Triton's interpreter patches its language again at each call of a device function, which is half of its time.
    Here a launch patches both of the modules that device functions see, once."""
    if importlib.util.find_spec("triton"):
        from triton import language
        from triton.runtime import interpreter

        sees_both = types.SimpleNamespace(__globals__={"tl": language, "core": language.core})
        interpreter._patch_lang = lambda kernel, patch=interpreter._patch_lang: patch(sees_both)
        interpreter.InterpretedFunction.__call__ = lambda self, *args, **keywords: self.rewrite()(*args, **keywords)


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


@pytest.fixture
def poisoned():
    """Fill every fresh `torch.empty` with NaN, so that an element a kernel skips cannot pass."""
    before = torch.are_deterministic_algorithms_enabled()
    torch.use_deterministic_algorithms(True, warn_only=True)
    yield
    torch.use_deterministic_algorithms(before)


@pytest.fixture
def tf32():
    before, torch.backends.cuda.matmul.fp32_precision = torch.backends.cuda.matmul.fp32_precision, "tf32"
    yield
    torch.backends.cuda.matmul.fp32_precision = before


@pytest.fixture(params=["reference", "native", "triton"])
def backend(request):
    return request.param


@pytest.fixture
def device(backend):
    """The GPU for Triton where there is one; otherwise its interpreter takes CPU tensors."""
    return torch.device("cuda" if backend == "triton" and torch.cuda.is_available() else "cpu")


@pytest.fixture
def kernel_calls(backend, monkeypatch):
    """The arguments of each call that reaches the back end, by primitive."""
    calls = collections.defaultdict(list)
    module = back_ends.load(backend)
    monkeypatch.setattr(module, "stack", lambda *args: None)  # its own would bypass the primitives
    monkeypatch.setattr(ops.stack, "_prepared", {})
    for name in ("forward", "gradients", "expand", "contract"):
        primitive = getattr(module, name)

        def recorded(*args, name=name, primitive=primitive):
            calls[name].append(args)
            return primitive(*args)

        monkeypatch.setattr(module, name, recorded)
    return calls
