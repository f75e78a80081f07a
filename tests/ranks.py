"""What `test_commands.py` runs on two processes. Each case ends with both computing one function."""

import copy
import os
import warnings

import torch
import torch.distributed as dist
from torch.distributed.fsdp import fully_shard
from torch.nn.parallel import DistributedDataParallel as DDP

from bench.stand_ins import FastKANStandIn, stack
from pukan_triton import PUKAN, PUKANLayer, convert


def own_rows(rank):
    """The ranks' ranges do not overlap."""
    return 5 + 3 * rank + 3 * torch.rand(64, 2)


def trained(model, x, steps=3):
    optimiser = torch.optim.Adam(model.parameters(), 1e-2)
    for _ in range(steps):
        optimiser.zero_grad()
        (model(x[:32]).square().mean() + (model(x[32:]) - 1).square().mean()).backward()  # two forwards, as for a PDE
        optimiser.step()
    return model


def check_equal(name, model):
    with torch.no_grad():
        mine = model.eval()(torch.linspace(5, 11, 20).view(10, 2))
    both = [torch.empty_like(mine) for _ in range(2)]
    dist.all_gather(both, mine)
    assert torch.equal(*both) and mine.std() > 0, name
    print(name)


def sharded(model):
    for module in (*model.layers, model):
        fully_shard(module, mesh=dist.init_device_mesh("cpu", (2,)))
    return model


class Uneven(torch.nn.Module):
    """Calls its layer as often as it is told to, on different rows."""

    def __init__(self, frozen=False):
        super().__init__()
        self.layer, self.offset = PUKANLayer(2, 1).requires_grad_(not frozen), torch.nn.Parameter(torch.zeros(1))

    def forward(self, x, calls=1):
        return sum((self.layer(rows + shift).mean(0) for shift, rows in enumerate([x] * calls)), 1 * self.offset)


def check_uneven_calls(x, rank):
    cases = {  # the model, DDP's keywords, each rank's calls, and the range of all their rows
        "rank 0 skips": (Uneven(), {"find_unused_parameters": True}, (0, 1), (8, 11)),
        "rank 1 skips a frozen layer": (Uneven(frozen=True), {}, (1, 0), (5, 8)),
        "rank 1 calls more often": (Uneven(), {}, (1, 3), (5, 13)),
    }
    for name, (model, keywords, calls, ends) in cases.items():
        wrapped = DDP(model, **keywords)
        for _ in range(75):  # past the end of the watch
            wrapped(x, calls[rank]).sum().backward()
        torch.testing.assert_close(torch.tensor(model.layer.domain), torch.tensor([ends] * 2).float(), atol=0.4, rtol=0)
        check_equal(name, model.layer)


def check_as_one_process(x):
    """From the first step on, with a domain that grows."""
    both = [torch.empty_like(x) for _ in range(2)]
    dist.all_gather(both, x)
    wrapped = DDP(PUKAN([2, 3, 1]))
    alone = copy.deepcopy(wrapped.module)
    for step in range(1, 4):
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")
            alone(step * torch.cat(both)).mean().backward()
        wrapped(step * x).mean().backward()
    torch.testing.assert_close(*[[weight.grad for weight in model.parameters()] for model in (wrapped, alone)])


def main():
    torch.manual_seed(rank := int(os.environ["RANK"]))
    x = own_rows(rank)
    early = PUKAN([2, 3, 1]).fit_domain(x)
    warmed_up = trained(PUKAN([2, 3, 1]), x) if rank == 0 else PUKAN([2, 3, 1])
    resumed = PUKAN([2, 3, 1])
    if rank == 0:
        resumed.load_state_dict(trained(PUKAN([2, 3, 1], basis="matern52", scale=3), x).state_dict())
    dist.init_process_group("gloo")
    warnings.filterwarnings("error", "A layer chose")

    models = {
        "early fit_domain": early,
        "warmed up on rank 0": warmed_up,
        "loaded on rank 0": resumed,
        "refined": copy.deepcopy(early).refine(40, x),
        "converted": convert(FastKANStandIn(2, 1, norm=False), x - 7, num_centers=16)[0],
        "lone layers": stack(PUKANLayer, [2, 3, 1]),
    }
    for name, model in models.items():
        check_equal(name, trained(DDP(model), x).module)

    on_meta = sharded(PUKAN([2, 4, 2], device="meta")).to_empty(device="cpu")
    on_meta.reset_parameters()
    chosen = {
        "DDP": (network := PUKAN([2, 3, 1]), DDP(network)),
        "compiled DDP": (network := PUKAN([2, 3, 1]), torch.compile(DDP(network), backend="aot_eager")),
        "FSDP": (on_meta, on_meta),
    }
    for name, (network, wrapped) in chosen.items():
        trained(wrapped, x, steps=45)  # past the end of the watch
        lo, hi = network.layers[0].grid.bounds()
        assert lo.max() < 5.4 and hi.min() > 10.6, name
        check_equal(name, network)

    check_uneven_calls(x, rank)
    check_as_one_process(x)

    with (uneven := DDP(PUKAN([2, 3, 1]))).join():
        for _ in range(3 + rank):
            uneven(torch.rand(8, 2)).sum().backward()
    check_equal("fitted after wrapping", DDP(PUKAN([2, 3, 1], domain=(0, 1))).module.fit_domain(x))

    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        if rank == 0:  # no collective may wait for the other rank
            PUKAN([2, 1])(x)
            print(caught[0].message)
    dist.barrier()
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
