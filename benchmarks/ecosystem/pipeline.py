"""fairscale: trains a `DistributedPipeline` of two stages, with distributed autograd."""

from __future__ import annotations

import torch
from fairscale.experimental.nn.distributed_pipeline import DistributedLoss, DistributedPipeline, PipelineModulesGraph
from torch import nn
from torch.distributed import autograd, rpc
from torch.distributed.nn import RemoteModule
from torch.distributed.optim import DistributedOptimizer

from .common import report, run_job


def drive() -> None:
    graph = PipelineModulesGraph()
    graph.add_sequence([RemoteModule(f"worker{rank}/cpu", nn.Linear, (32, 32)) for rank in (0, 1)], [0])
    pipeline = DistributedPipeline(graph, chunks=4, checkpoint="never")
    optimizer = DistributedOptimizer(torch.optim.SGD, pipeline.parameter_rrefs(), lr=0.5)
    criterion = DistributedLoss(nn.MSELoss)
    inputs = torch.rand(64, 32)

    def step() -> float:
        with autograd.context() as context_id:
            loss = criterion(pipeline(inputs), rpc.RRef(inputs))
            loss.backward(context_id)
            optimizer.step(context_id)
        return float(loss.to_here().detach())

    step()
    report(lambda: [step() for _ in range(50)])


if __name__ == "__main__":
    run_job(2, drive)
