"""Train on several processes: torchrun --standalone --nproc-per-node 2 examples/distributed.py [ddp|fsdp]"""

import copy
import os
import sys

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.checkpoint.state_dict import StateDictOptions, get_model_state_dict
from torch.distributed.fsdp import fully_shard

from pukan_triton import PUKAN


def main(method: str = "ddp") -> None:
    on_gpus = torch.cuda.device_count() >= int(os.environ["LOCAL_WORLD_SIZE"])
    device = torch.device(f"cuda:{os.environ['LOCAL_RANK']}" if on_gpus else "cpu")
    torch.get_device_module(device).set_device(device)
    dist.init_process_group("nccl" if on_gpus else "gloo")
    torch.manual_seed(0)
    x = (10 * torch.randn(256 * dist.get_world_size(), 3)).to(device)
    y = torch.sin(x / 10).sum(1, keepdim=True)
    mine = slice(dist.get_rank(), None, dist.get_world_size())

    network = PUKAN([3, 8, 1], 8, init="fan_in", device=device).fit_domain(x[mine])  # the range over all ranks
    alone = copy.deepcopy(network)
    model: nn.Module = network
    if method == "fsdp":
        mesh = dist.init_device_mesh(device.type, (dist.get_world_size(),))
        for module in (*network.layers, network):
            fully_shard(module, mesh=mesh)
    else:
        model = nn.parallel.DistributedDataParallel(network)

    for trained, rows in ((model, mine), (alone, slice(None))):
        optimiser = torch.optim.SGD(trained.parameters(), lr=0.1)
        for _ in range(20):
            optimiser.zero_grad()
            (loss := (trained(x[rows]) - y[rows]).square().mean()).backward()
            optimiser.step()

    state = get_model_state_dict(model, options=StateDictOptions(full_state_dict=True))
    torch.testing.assert_close(state, alone.state_dict())
    if dist.get_rank() == 0:
        print(f"{method}: loss {loss.item():.3f}, with the weights and grids of one process on the whole batch")
    dist.destroy_process_group()


if __name__ == "__main__":
    main(*sys.argv[1:])
