"""The examples and the command-line tools, run as users run them."""

import json
import re

import pytest
import torch

from examples import beam, burgers, franke, helmholtz, kernel_ridge, kovasznay, wave_equation

from .processes import run_python


def test_the_papers_network_fits_frankes_function():
    assert franke.main() < 1e-3


@pytest.mark.parametrize("example", [helmholtz, wave_equation])
def test_a_short_pde_run_nears_the_exact_solution(example, tmp_path):
    assert example.main(900, tmp_path / "u.png") < 0.05 and (tmp_path / "u.png").exists()


@pytest.mark.parametrize(
    ("example", "steps", "error"), [(kovasznay, 90, 0.01), (beam, 300, 0.01), (burgers, 300, 0.02)]
)
@pytest.mark.filterwarnings("error:derivatives has no rule")
def test_a_short_run_with_a_wrapped_model_nears_the_exact_solution(example, steps, error, tmp_path):
    assert example.main(steps, tmp_path / "u.png") < error


@pytest.mark.parametrize("example", [kovasznay, beam, burgers])
def test_an_examples_exact_solution_solves_its_equation(example):
    lo, hi = torch.tensor(example.DOMAIN, dtype=torch.float64).T
    points = lo + (hi - lo) * torch.cat([0 * lo[None], torch.rand(20, len(lo)), 0 * lo[None] + 1])
    assert example.loss(example.exact, points[1:] if example is burgers else points) < 1e-8


def test_kernel_ridge_regression_equals_a_fit_of_the_weights():
    assert kernel_ridge.main() < 1e-9


@pytest.mark.parametrize("method", ["ddp", "fsdp"])
def test_two_processes_train_as_one(method):
    arguments = ("--standalone", "--local-addr=127.0.0.1", "--nproc-per-node=2", "examples/distributed.py", method)
    assert "one process on the whole batch" in run_python("-m", "torch.distributed.run", *arguments)


def test_ranks_end_with_one_function_however_they_began():
    arguments = ("--standalone", "--local-addr=127.0.0.1", "--nproc-per-node=2", "-m", "tests.ranks")
    printed = run_python("-m", "torch.distributed.run", *arguments)
    assert printed.count("FSDP") == 2 and "this rank's data alone" in printed


def test_the_gpu_check_runs_its_tests_and_timings(tmp_path):
    arguments = ("--tests", "tensors", "--races", "tiny", "--precisions", "float32", "bfloat16", "--out", tmp_path)
    printed = run_python("-m", "bench.gpu_check", *arguments)
    assert "Tests passed" in printed and "Timed 2 of 2" in printed and "backward, bfloat16" in printed
    assert {file.name for file in tmp_path.iterdir()} == {"tests.log", "timings.json", "timings.md", "timings.png"}


def test_the_self_check_reports_each_back_end():
    printed = run_python("-m", "pukan_triton", TRITON_INTERPRET=None, CUDA_VISIBLE_DEVICES="")
    assert float(re.findall(r"native +\| cpu +\| (\S+)", printed)[0]) < 1e-6 and "Triton needs a GPU" in printed


def test_the_benchmark_saves_its_results(tmp_path):
    arguments = ("--shape", "40,3,2,5", "network", "--no-compile", "--seconds", "0", "--out", tmp_path / "run")
    assert "custom: 40, 3→2, G 5" in run_python("-m", "bench", *arguments)
    saved = json.loads((tmp_path / "run.json").read_text())
    assert saved["about"]["torch"] and {"ours", "eager", "context"} == {record["role"] for record in saved["records"]}
    assert (tmp_path / "run.png").exists()
