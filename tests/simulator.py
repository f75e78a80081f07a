"""A pytest plugin that runs the Triton back end as compiled PTX on `gpu_sim`, a simulator that is not in this project.

    PYTHONPATH=<the folder that holds gpu_sim> GPU_SIM_CARD=a100 pytest -p tests.simulator tests/test_compiled.py

An instruction that it lacks is registered here, with `gpu_sim.instructions.table.instruction`.
"""

import importlib
import os

import gpu_sim
import pytest

gpu_sim.install(os.environ.get("GPU_SIM_CARD", "h100"))
back_end = importlib.import_module("pukan_triton.back_ends.triton")  # after `install`, since it defines kernels
chip = back_end.tiles.nvidia_card(gpu_sim.card.capability, gpu_sim.card.sm_count, gpu_sim.card.shared_memory)
obstacle = back_end.obstacle
back_end.tiles.card = lambda device: chip
back_end.obstacle = lambda device, dtype: obstacle(device, dtype) if dtype.itemsize == 8 else None


@pytest.fixture(autouse=True)
def no_hazard_in_the_machine_code():
    """Some races leave the simulated values right."""
    known = len(gpu_sim.kernels())
    yield
    assert not gpu_sim.hazards(gpu_sim.kernels()[known:])


def pytest_report_header():
    return f"Triton kernels run on a simulated {gpu_sim.card.name}, not on a GPU"
