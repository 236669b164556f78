"""One of two ranks that train under DDP, with batches of different sizes. It writes what it saw to RANK.json."""

import copy
import json
import os
import sys
import time
from datetime import timedelta
from pathlib import Path

import torch
import torch.distributed as dist
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.nn.parallel import DistributedDataParallel

import kforge
from model.models import stack
from model.scripted import scripted

TIMEOUT = 20  # seconds, which is less than the search takes


def alone(rank):
    """The first rank comes to a new graph while the other waits in a collective. Gives whether it searched."""
    if rank == 0:
        with torch.no_grad():
            kforge.compile(stack()[0], card="cpu", runs_dir="alone")(torch.randn(24, 16))
    dist.barrier()
    return Path("alone").exists()


def sharded(machine):
    """The launches of a step under FSDP, and how far its loss and its input's gradient are from PyTorch's."""
    torch.compiler.reset()
    (model, inputs), (plain, _), found = stack(), stack(), []
    fast = kforge.compile(fully_shard(model, mesh=init_device_mesh("cpu", (2,))), card="cpu")
    for each in (fast, plain, fast):
        before, x = len(machine.launches), inputs["x"].detach().requires_grad_()
        torch.manual_seed(0)
        (loss := each(x)["loss"]).backward()
        found.append(torch.cat([loss.detach()[None], x.grad.flatten()]))
    return len(machine.launches) - before, float((found[2] - found[1]).abs().max())


def main(rank):
    model, _ = stack()
    plain, seen = copy.deepcopy(model), {"errors": [], "launches": []}
    store = dist.FileStore("store", 2)
    store.add("loaded", 1)
    while store.add("loaded", 0) < 2:  # so that a slow import does not use the timeout up
        time.sleep(0.05)
    dist.init_process_group("gloo", store=store, rank=rank, world_size=2, timeout=timedelta(seconds=TIMEOUT))
    with scripted() as machine:
        # With such buckets, Dynamo would cut the graph within each region.
        dist._DEFAULT_FIRST_BUCKET_BYTES = 1024
        fast = kforge.compile(DistributedDataParallel(model, bucket_cap_mb=0.001), card="cpu", max_rounds=1)
        reference = DistributedDataParallel(plain)
        for step in range(2):
            x, before = torch.randn(24 + 2 * rank, 16), len(machine.launches)
            for each in (fast, reference):
                torch.manual_seed(step + rank)
                each(x)["loss"].backward()
            pairs = zip(model.parameters(), plain.parameters(), strict=True)
            seen["errors"].append(max(float((a.grad - b.grad).abs().max()) for a, b in pairs))
            seen["launches"].append(len(machine.launches) - before)
        seen["alone"] = alone(rank)
        seen["sharded"] = sharded(machine)
    Path(f"{rank}.json").write_text(json.dumps(seen))
    dist.barrier()
    os._exit(0)  # gloo's destructor may wait for a thread that needs the interpreter's lock


if __name__ == "__main__":
    main(int(sys.argv[1]))
