"""The library that csrc/ builds, and the structs of csrc/api.h. Importing this fails if it was not built."""

import ctypes
import importlib.util
from ctypes import c_double, c_int64, c_void_p

import torch

LANES = {"avx512": 16, "avx2": 8, "default": 4}  # float32 values in a vector
_capability = torch.backends.cpu.get_cpu_capability().lower()
INSTRUCTION_SET = _capability if _capability in LANES else "default"
ROUTES = ("dense", "edges", "band", "flat", "stored")
PARALLEL_FOR = ctypes.cast(ctypes.CDLL(torch._C.__file__).torch_parallel_for, c_void_p).value


def _fields(kind: type, names: str) -> list[tuple[str, type]]:
    return [(name, kind) for name in names.split()]


class Pieces(ctypes.Structure):
    _fields_ = [*_fields(c_int64, "powers cells margin span"), *_fields(c_void_p, "by_power by_centre")]


class Plan(ctypes.Structure):
    _fields_ = [
        *_fields(c_int64, "family route centres window normalize is_double inputs outputs channels term_count order"),
        *_fields(c_int64, "bounds_start knots forgiving unsorted"),
        *_fields(c_double, "scale guard reach domain_chosen"),
        ("constants", c_double * 3),
        ("pieces", Pieces),
        ("terms", ctypes.POINTER(c_int64)),
        ("parallel_for", c_void_p),
    ]


class Tensors(ctypes.Structure):
    _fields_ = [
        *_fields(c_int64, "threads rows x_row_stride x_input_stride"),
        *_fields(c_void_p, "x table weight s v z y features dx dweight ds"),
        *_fields(c_int64, "v_channel_stride v_row_stride v_output_stride"),
        *_fields(c_void_p, "base_weight bias dbase dbias"),
    ]


class LayerPlans(ctypes.Structure):
    _fields_ = _fields(Plan, "forward parameter_gradients all_gradients")


def check(status: int) -> None:
    if status:
        raise MemoryError("the CPU kernels could not allocate their scratch memory")


def address(tensor: torch.Tensor | None) -> int | None:
    return None if tensor is None else tensor.data_ptr()


def load(path: str | None) -> ctypes.CDLL:
    library = ctypes.CDLL(path)
    if not library.pukan_has_sizes(ctypes.sizeof(Plan), ctypes.sizeof(Tensors)):
        raise ImportError("the CPU kernels were built from another version; reinstall with --no-cache-dir")
    library.pukan_family.argtypes = [ctypes.c_char_p]
    library.pukan_run.argtypes = [ctypes.POINTER(Plan), ctypes.POINTER(Tensors)]
    library.pukan_run_stack.argtypes = [c_void_p, c_int64, ctypes.POINTER(Tensors), c_void_p]
    return library


_built = importlib.util.find_spec("_pukan_triton_cpu") and importlib.util.find_spec(
    f"_pukan_triton_cpu.{INSTRUCTION_SET}"
)
if _built is None:
    raise ImportError("the CPU kernels were not built; install a C++ compiler, then reinstall with --no-cache-dir")
LIBRARY = load(_built.origin)
