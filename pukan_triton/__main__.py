"""`python -m pukan_triton`: what is installed, which back ends work, and how well."""

import itertools
import platform
import time
from importlib import metadata

import torch

from . import PUKAN, back_ends
from .fitting.least_squares import relative_error
from .tools.markdown import table

_STEPS = 200


def _train(backend: str, device: torch.device, steps: int) -> tuple[float, float, float]:
    """The output's error against float64 after training, the fit's RMSE, and the seconds a step takes."""
    torch.manual_seed(0)
    x, model = torch.rand(1000, 2).to(device), PUKAN([2, 12, 12, 1], backend=backend).to(device)
    target = torch.sin(3 * x).prod(1, keepdim=True)
    optimiser, times = torch.optim.AdamW(model.parameters(), lr=3e-3), []
    for _ in range(steps):
        start = time.perf_counter()
        optimiser.zero_grad()
        (loss := (model(x) - target).square().mean()).backward()
        optimiser.step()
        rmse = loss.sqrt().item()
        times.append(time.perf_counter() - start)
    exact = PUKAN([2, 12, 12, 1], backend="reference", dtype=torch.float64)
    exact.load_state_dict(model.state_dict())
    return relative_error(model(x), exact(x.cpu().double())), rmse, sorted(times)[steps // 2]


def versions(*packages: str) -> dict[str, str]:
    """Of those that are installed."""
    installed = {package.name.replace("-", "_"): package.version for package in metadata.distributions()}
    return {name: installed[name] for name in packages if name in installed}


def main() -> None:
    found = {**versions("pukan_triton", "torch", "triton", "triton_rocm"), "Python": platform.python_version()}
    print(", ".join(f"{name} {version}" for name, version in found.items()))
    cpu = torch.device("cpu")
    best = torch.device("cuda") if torch.cuda.is_available() else cpu
    gpu = torch.cuda.get_device_name() if best != cpu else "none"
    print(f"CPU: {torch.backends.cpu.get_cpu_capability()}, {torch.get_num_threads()} threads. GPU: {gpu}.")
    print(f"Training PUKAN([2, 12, 12, 1]) on 1000 points for {_STEPS} steps on each back end.\n")

    baselines: dict[torch.device, float] = {}
    rows = [("back end", "device", "error against float64", "fit RMSE", "ms a step", "× the reference")]
    reasons = []
    names = sorted(set(back_ends.NAMES) - {"auto"}, key=lambda name: (name != back_ends.FALLBACK, name))
    for device, backend in itertools.product(dict.fromkeys([cpu, best]), names):
        if reason := back_ends.obstacle(backend, device, torch.float32):
            reasons.append(f"{backend} does not work on {device}: {reason}")
            continue
        interpreted = backend not in (back_ends.FALLBACK, back_ends.choose("auto", device, torch.float32)[0])
        error, rmse, seconds = _train(backend, device, 1 if interpreted else _STEPS)
        speedup = baselines.setdefault(device, seconds) / seconds
        place = "interpreter, 1 step" if interpreted else str(device)
        rows.append((backend, place, f"{error:.1e}", f"{rmse:.1e}", f"{1e3 * seconds:.2f}", f"{speedup:.1f}"))
    print(table(rows), *reasons, sep="\n")


if __name__ == "__main__":
    main()
