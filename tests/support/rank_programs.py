"""What each rank runs for test_distributed.py: `mpiexec -n 2 python rank_programs.py NAME cpu`."""

import collections
import copy
import os
import sys
import time

import pytest
from graphs import counts

import miniflow as flow
import miniflow.distributed as dist
from miniflow import nn
from miniflow.nn.parallel import DistributedDataParallel
from miniflow.testing import assert_close
from miniflow.utils.data import DataLoader, DistributedSampler


def collectives():
    assert dist.get_world_size() == 2 and flow.get_num_threads() == max(1, all_threads // 2)
    results = {"SUM": [3, 8], "AVG": [1.5, 4], "PRODUCT": [2, 15], "MIN": [1, 3], "MAX": [2, 5]}
    for dtype in (flow.float64, flow.bfloat16, flow.float16, flow.int64, flow.int16, flow.uint8):
        for name, expected in results.items():
            if name != "AVG" or dtype.is_floating_point:
                x = flow.tensor([[1, 7, 5], [2, 7, 3]][rank], dtype, device)
                dist.all_reduce(x[::2], dist.ReduceOp[name])
                assert x.tolist() == [expected[0], 7, expected[1]]
    for shape, dtype in [((), flow.bool), ((0, 2), flow.int8), ((2, 3), flow.bfloat16)]:
        x, y = (flow.full(shape, rank, dtype=dtype, device=device).t() for _ in range(2))
        parts = [flow.empty_like(x) for _ in range(2)]
        dist.all_gather(parts, x)
        dist.broadcast(x, 1)
        dist.all_reduce(y)
        assert all(bool(z.all()) for z in (parts[0] == 0, parts[1] == 1, x == 1, y == 1))
    x = flow.ones(2, requires_grad=True, device=device)
    square = (x * x).sum()
    dist.all_reduce(x)
    with pytest.raises(RuntimeError, match=r"in.?place"):
        square.backward()
    for all_reduce in (dist.all_reduce, flow.compile(dist.all_reduce)):
        with pytest.raises(RuntimeError, match=r"all_reduce.*but rank"):
            all_reduce(flow.ones(1 + rank, device=device))
    dist.barrier()
    loader = DataLoader(range(4), 2, sampler=DistributedSampler(range(4)), num_workers=1)
    (seen,) = loader
    dist.all_reduce(total := (2**seen).sum())
    assert total.item() == 15


def collectives_in_pieces():
    """As tensors too long for one call of MPI travel."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("miniflow.distributed.mpi._MOST_AT_ONCE", 5)
        ramp = flow.arange(13.0, device=device)
        dist.all_gather(parts := [flow.empty_like(ramp) for _ in range(2)], ramp + rank)
        dist.broadcast(sent := ramp * rank, 1)
        dist.all_reduce(total := ramp + rank)
    assert_close([*parts, sent, total], [ramp, ramp + 1, ramp, 2 * ramp + 1], rtol=0, atol=0)


def collectives_in_a_graph():
    def exchanges(x):
        dist.all_reduce(count := flow.ones((), device=device))  # no constant, although it looks so
        doubled = 2 * x
        before = doubled.sum()
        dist.all_reduce(doubled)
        dist.all_reduce(doubled)
        dist.broadcast(sent := x + 1, 0)  # rank 0 never looks at it again
        dist.barrier()
        dist.all_gather(parts := [flow.empty_like(x) for _ in range(size)], x * x)
        dist.all_reduce(x[1:], dist.ReduceOp.MAX)
        return count, before, doubled, flow.stack(parts), sent if rank else x + 1, x + 0

    graph = flow.compile(exchanges)
    for step in range(3):
        x = flow.arange(3.0, device=device) + 10 * step + rank
        expected, got = exchanges(x.clone()), graph(x)
        assert expected[0].item() == size and expected[3][0, 0].item() == 100 * step**2
        assert [y.tolist() for y in (*got, x)] == [y.tolist() for y in (*expected, expected[-1])]
    with flow.profiler.profile() as profile:
        assert graph(x)[0].item() == size
    assert sum(event.name == "all_reduce" for event in profile.events()) == 4


class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.body = nn.Sequential(nn.Linear(4, 7), nn.Tanh(), nn.Linear(7, 4))
        self.body[2].weight = nn.Parameter(flow.randn(7, 4).t())
        self.unused, self.frozen = nn.Linear(1, 1), nn.Linear(4, 4).requires_grad_(False)
        self.tail = nn.Sequential(*(nn.Linear(4, 4) for _ in range(4)))

    def forward(self, x):
        return {"y": self.tail(self.body(self.frozen(self.body(x))))}


def twins():
    """A model for the whole batch, and one that gets its weights only by way of rank 0."""
    flow.manual_seed(0)
    whole, batches = Net().to(device), flow.randn(3, 8, 4, device=device)
    return whole, Net().to(device) if rank else copy.deepcopy(whole), batches


def backward(model, net, x):
    penalty = net.body[0].weight.square().sum() * x.mean()  # from before the forward
    (loss := model(x)["y"].mul_(2).square().mean() + penalty).backward()
    return loss


def assert_same_weights(mine, whole):
    for got, expected in zip(mine.parameters(), whole.parameters(), strict=True):
        assert_close(got, expected)


def halves_equal_the_whole():
    for inside, outside in [(False, False), (True, False), (False, True)]:
        whole, mine, batches = twins()
        module = flow.compile(mine, disable=not inside)
        parallel = DistributedDataParallel(module, bucket_cap_mb=1e-4)
        parallel = flow.compile(parallel, disable=not outside)
        optimizers = [flow.optim.SGD(net.parameters(), 0.1, momentum=0.9) for net in (whole, mine)]
        for x in batches:
            backward(whole, whole, x)
            backward(whole, whole, x + 1)
            with parallel.no_sync():
                backward(parallel, mine, x.chunk(size)[rank])
            grads = [flow.empty(7, device=device) for _ in range(size)]
            dist.all_gather(grads, mine.body[0].bias.grad)
            assert size == 1 or not flow.equal(*grads)
            backward(parallel, mine, x.chunk(size)[rank] + 1)
            assert mine.unused.weight.grad is None
            for optimizer in optimizers:
                optimizer.step()
                optimizer.zero_grad()
        assert_same_weights(mine, whole)


def clipping_optimizer(net):
    group = {"params": net.parameters(), "clip_grad_max_norm": 0.1, "clip_grad_norm_type": 2.0}
    return flow.optim.SGD([group], 0.1, momentum=0.9, weight_decay=0.1)


def training_graph(model, net, pieces=1):
    graph = nn.Graph.trace(lambda x: backward(model, net, x))
    graph.add_optimizer(clipping_optimizer(net))
    graph.config.set_gradient_accumulation_steps(pieces)
    return graph


def compiled_step(model, net):
    optimizer = clipping_optimizer(net)

    def step(x):
        backward(model, net, x)
        optimizer.clip_grad()
        optimizer.step()
        optimizer.zero_grad()

    return flow.compile(step)


def halves_equal_the_whole_in_a_graph():
    for make in (training_graph, lambda *models: training_graph(*models, pieces=2), compiled_step):
        whole, mine, batches = twins()
        step = make(DistributedDataParallel(mine, bucket_cap_mb=1e-4), mine)
        optimizer = clipping_optimizer(whole)
        for x in batches:
            step(x.chunk(size)[rank])
            backward(whole, whole, x)
            assert nn.utils.clip_grad_norm_(whole.parameters(), 0.1) > 0.1
            optimizer.step()
            optimizer.zero_grad()
        assert_same_weights(mine, whole)
        assert make is compiled_step or counts(step) == (1, 0)


def buckets_leave_during_backward():
    net = nn.Sequential(*(nn.Linear(4, 4, bias=False) for _ in range(3))).to(device)
    model, x = DistributedDataParallel(net, bucket_cap_mb=1e-6), flow.ones(2, 4, device=device)
    graph = nn.Graph.trace(lambda x: model(x).square().sum().backward())
    graph.add_optimizer(flow.optim.SGD(net.parameters(), 0.1))
    graph.config.set_gradient_accumulation_steps(2)
    graph(x)
    for step in (graph, graph.build):
        with flow.profiler.profile() as profile:
            step(x)
        names = [event.name for event in profile.events()]
        sent = [i for i, name in enumerate(names) if name in ("all_reduce", "begin_all_reduce")]
        assert all("linear_weight_grad" in names[sent[i] : sent[i + 1]] for i in range(2)), names
        assert step is not graph or len(sent) == 3  # and not once for each piece


class Branches(nn.Module):
    def __init__(self):
        super().__init__()
        self.norm = nn.BatchNorm1d(1, affine=False, momentum=1.0)
        self.scales = nn.ParameterList([nn.Parameter(flow.ones(())) for _ in range(2)])
        self.register_buffer("four", flow.tensor(4.0))

    def forward(self, x):
        return self.norm(x).sum() + self.four * self.scales[rank]


def branches_and_buffers():
    model = DistributedDataParallel(net := Branches().to(device))
    x = flow.tensor([[1.0], [3.0]], device=device) + rank
    first, second = model(x), model(x)
    first.backward()
    assert [scale.grad.item() for scale in net.scales] == [2, 2]
    assert net.norm.running_mean.item() == 2
    second.backward(inputs=list(net.scales))
    assert [scale.grad.item() for scale in net.scales] == [4, 4]

    graph = nn.Graph.trace(lambda x: model(x).backward())
    graph.add_optimizer(flow.optim.SGD(net.parameters(), 1.0))
    with pytest.raises(RuntimeError, match=r"find_unused_parameters.*but rank"):
        graph(x)
    model.find_unused_parameters = True
    graph(x + 1)
    assert [scale.item() for scale in net.scales] == [-1, -1]
    assert net.norm.running_mean.item() == 3


def a_failed_backward_is_forgotten():
    net = nn.Sequential(nn.Linear(2, 2), nn.Linear(2, 1)).to(device)
    model, x = DistributedDataParallel(net, bucket_cap_mb=1e-6), flow.ones(2, device=device)
    with net[0].weight.register_hook(lambda grad: 1 / 0), pytest.raises(ZeroDivisionError):
        model(x).backward()
    model.zero_grad()
    (model(x) * (1 + rank)).backward()
    assert net[1].bias.grad.item() == 1.5


def training():
    collectives()
    collectives_in_pieces()
    collectives_in_a_graph()
    halves_equal_the_whole()
    halves_equal_the_whole_in_a_graph()
    buckets_leave_during_backward()
    branches_and_buffers()
    a_failed_backward_is_forgotten()
    if device == "cuda":
        with flow.profiler.profile() as profile:
            dist.all_reduce(flow.ones(1, device=device))
        gpus = flow.cuda.device_count()
        assert flow.cuda.current_device() == rank % gpus
        expected = "mpi_all_reduce" if gpus == 1 else "nccl_all_reduce"
        assert profile.events()[-1].kernels[0][0] == expected


def alone():
    model = DistributedDataParallel(nn.Linear(2, 1).to(device))
    flow.compile(model)(flow.ones(2, device=device)).backward()
    dist.all_reduce(model.module.bias.grad)
    assert size == 1 and model.module.bias.grad.item() == 1


def nccl_alone():
    from miniflow.distributed import nccl
    from miniflow.runtime.cuda.driver import check, cu

    calls, call = collections.Counter(), nccl._call

    def counted(name, *arguments):
        if name in ("ncclAllReduce", "ncclBroadcast", "ncclAllGather"):
            status = check(cu.cuStreamIsCapturing(arguments[-1]))
            calls[name, status.name.endswith("ACTIVE")] += 1
        call(name, *arguments)

    nccl._call = counted
    for dtype in (flow.float64, flow.bfloat16, flow.float16, flow.int64, flow.int16, flow.bool):
        for op in dist.ReduceOp:
            if op is not dist.ReduceOp.AVG or dtype.is_floating_point:
                dist.all_reduce(x := flow.tensor([1, 0, 1], dtype, device), op)
                assert x.tolist() == [1, 0, 1]
    collectives_in_a_graph()  # at each replay, only NCCL can have filled what all_gather returns
    halves_equal_the_whole()
    halves_equal_the_whole_in_a_graph()
    buckets_leave_during_backward()
    assert len(calls) == 6, calls  # each of the three, both captured and not

    _, net, batches = twins()
    graph = training_graph(DistributedDataParallel(net, [0]), net)
    calls.clear()
    for x in batches:
        graph(x)
    assert calls == {("ncclAllReduce", True): 1}


def one_raises():
    if rank:
        raise ValueError("a bad batch")
    time.sleep(100)


def one_leaves():
    model = DistributedDataParallel(net := Net().to(device))
    graph = training_graph(model, net)
    for _ in range(2 - rank):
        graph(flow.ones(2, 4, device=device))
    sys.exit(0)


if __name__ == "__main__":
    program, device = sys.argv[1:]
    all_threads = flow.get_num_threads()
    dist.init_process_group()
    rank, size = dist.get_rank(), dist.get_world_size()
    globals()[program]()
    dist.destroy_process_group()
    os.write(1, b"done\n")
