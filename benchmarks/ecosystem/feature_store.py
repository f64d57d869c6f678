"""PyG: looks up node features that lie in two partitions."""

from __future__ import annotations

import torch
from torch_geometric.distributed import DistContext, LocalFeatureStore
from torch_geometric.distributed import rpc as pyg_rpc

from .common import port, report

NODES = 20_000
PARTITIONS = 2


def main(rank: int) -> None:
    torch.manual_seed(0)
    features = torch.rand(NODES, 128)
    partition_of = torch.arange(NODES) % PARTITIONS
    context = DistContext(rank, rank, PARTITIONS, PARTITIONS, "features")
    pyg_rpc.init_rpc(context, "127.0.0.1", port())
    own = (partition_of == rank).nonzero().flatten()
    store = LocalFeatureStore.from_data(own, features[own])
    store.num_partitions = PARTITIONS
    store.partition_idx = rank
    store.node_feat_pb = partition_of
    store.meta = {"is_hetero": False}
    store.set_rpc_router(pyg_rpc.RPCRouter(pyg_rpc.rpc_partition_to_workers(context, PARTITIONS, rank)))
    pyg_rpc.global_barrier()
    if rank == 0:
        report(lambda: [float(store.lookup_features(torch.randint(NODES, (256,))).wait().sum()) for _ in range(1000)])
    pyg_rpc.shutdown_rpc()


if __name__ == "__main__":
    torch.multiprocessing.spawn(main, nprocs=PARTITIONS)
