"""A script for torchrun: opens data on every rank, and writes what each did and got to opened-RANK.json."""

import json
import os
import sys
from collections import Counter
from dataclasses import replace
from pathlib import Path

import torch.distributed as dist

import dtrain
from dtrain.data.index.formats import open_source
from dtrain.data.loading.cache import with_cache
from dtrain.data.loading.cache_choice import choose_cache
from dtrain.distributed.world import World
from dtrain.errors import UserError

counts = Counter()


def count_file_use(event, arguments):
    if event == "open" and str(arguments[0]).endswith(".csv"):
        counts["manifests read"] += 1
    if event == "os.listdir" and "photos" in str(arguments[0]):
        counts["folders listed"] += 1


def counted_stat(path, stat=os.stat, **options):
    if not isinstance(path, int) and os.fsdecode(path).endswith((".jpg", ".tar")):
        counts["stats"] += 1
    return stat(path, **options)


def count_traffic(name, size_of):
    collective = getattr(dist.distributed_c10d, name)

    def counted(*arguments, **options):
        counts["bytes"] += size_of(arguments[0])
        return collective(*arguments, **options)

    setattr(dist, name, counted)
    setattr(dist.distributed_c10d, name, counted)  # where the collectives of objects find it


def opened(data, world, **settings):
    counts.clear()
    config = dtrain.Config(channels=3, **{"cache": "none"} | settings)
    try:
        (source,) = open_source(data, "--data", config, world).values()
    except UserError as error:
        return {"error": str(error)}
    source = with_cache(source, choose_cache(source, config, passes=1), config, world)
    return {**counts, "fingerprint": source.fingerprint, "labels": source.labels.tolist(), "classes": source.classes}


def facts_of(data, world):
    (source,) = open_source(data, "--data", dtrain.Config(), world).values()
    reads, read = [], source.read
    source.read = lambda index: reads.append(index) or read(index)
    digests = source.facts(world)["digest"][:, 0].tolist()
    return {"digests": digests, "samples read": len(reads), "version": source.version()}


dist.init_process_group("gloo")
rank = dist.get_rank()
one_node = World(rank=rank, size=3, local_rank=rank, local_size=3, control=dist.group.WORLD)
two_nodes = replace(one_node, local_rank=[0, 1, 0][rank], local_size=[2, 2, 1][rank])
pair = dist.new_group([0, 1])
sys.addaudithook(count_file_use)
os.stat = counted_stat
count_traffic("all_reduce", lambda tensor: tensor.nbytes)
count_traffic("broadcast", lambda tensor: tensor.nbytes)
count_traffic("all_gather", lambda tensors: sum(tensor.nbytes for tensor in tensors))

results = {
    "manifest": opened("list.csv", one_node),
    "manifest on two nodes": opened("list.csv", two_nodes, cache_dir=f"node{rank // 2}"),
    "bad manifest": opened("bad.csv", one_node),
    "cached images": opened("photos", one_node, cache="encoded"),
    "shards": opened("shards", one_node, cache_dir="cache3"),
    "facts": facts_of("shards", one_node),
    "fewer shards than ranks": opened(f"{sys.argv[1]}/s-{{000..001}}.tar", one_node),
    "served shards": opened(f"{sys.argv[1]}/s-{{000..019}}.tar", one_node),
}
if rank < 2:
    results["shards on two ranks"] = opened("shards", replace(one_node, size=2, local_size=2, control=pair))
if rank == 2:  # alone, so a collective would hang or fail
    counts.clear()
    dtrain.Loader("list.csv", 3, cache="encoded", workers=0, device="cpu")
    results["loader"] = {"bytes": counts["bytes"]}
Path(f"opened-{rank}.json").write_text(json.dumps(results))
dist.barrier()
dist.destroy_process_group()
