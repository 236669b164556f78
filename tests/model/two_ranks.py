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
from torch.nn.parallel import DistributedDataParallel

import kforge
from model.models import stack
from model.scripted import scripted

TIMEOUT = 12  # seconds, which is less than the search takes


def main(rank):
    model, _ = stack()
    plain, seen = copy.deepcopy(model), {"errors": [], "launches": [], "seconds": []}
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
            x, began, before = torch.randn(24 + 2 * rank, 16), time.monotonic(), len(machine.launches)
            for each in (fast, reference):
                torch.manual_seed(step + rank)
                each(x)["loss"].backward()
            pairs = zip(model.parameters(), plain.parameters(), strict=True)
            seen["errors"].append(max(float((a.grad - b.grad).abs().max()) for a, b in pairs))
            seen["launches"].append(len(machine.launches) - before)
            seen["seconds"].append(time.monotonic() - began)
    Path(f"{rank}.json").write_text(json.dumps(seen))
    dist.barrier()
    os._exit(0)  # gloo's destructor may wait for a thread that needs the interpreter's lock


if __name__ == "__main__":
    main(int(sys.argv[1]))
