"""Ranks on this machine. What they run is in rank_programs.py."""

import subprocess
import sys

import pytest
from harness import needs_gpu
from launcher import environment, mpiexec, needs_mpi
from paths import SUPPORT

import miniflow as flow
from miniflow.utils.data.distributed import DistributedSampler


def run(program, ranks=2, device="cpu", **variables):
    command = [sys.executable, SUPPORT / "rank_programs.py", program, device]
    command = mpiexec(ranks) + command if ranks > 1 else command
    options = {"capture_output": True, "text": True, "timeout": 180}
    return subprocess.run(command, env=environment(**variables), **options)


@needs_mpi
@pytest.mark.parametrize(("program", "ranks"), [("training", 2), ("alone", 1)])
def test_ranks_train_like_one_process(program, ranks, device):
    result = run(program, ranks, device)
    assert (result.returncode, result.stdout.count("done")) == (0, ranks), result.stderr


@needs_mpi
@needs_gpu
def test_nccl_runs_inside_a_cuda_graph():
    result = run("nccl_alone", 1, "cuda")
    assert (result.returncode, result.stdout.count("done")) == (0, 1), result.stderr


@needs_mpi
@pytest.mark.parametrize(
    ("program", "message"),
    [("one_raises", "ValueError: a bad batch"), ("one_leaves", "but rank 1 has ended")],
)
def test_one_failure_stops_all_ranks(program, message, device):
    result = run(program, device=device)
    assert result.returncode and message in result.stderr, result.stderr
    assert "done" not in result.stdout and "TIMED OUT" not in result.stdout + result.stderr


@needs_mpi
def test_another_launcher_is_refused():
    assert "WORLD_SIZE is 2, but MPI has 1" in run("alone", 1, WORLD_SIZE="2").stderr


def test_without_a_group():
    with pytest.raises(RuntimeError, match="init_process_group"):
        flow.nn.parallel.DistributedDataParallel(flow.nn.Linear(1, 1))
    with pytest.raises(ValueError, match="'nccl' or 'mpi', got 'ucc'"):
        flow.distributed.init_process_group("ucc")
    if not flow.cuda.is_available():
        with pytest.raises(RuntimeError, match="nccl needs a GPU"):
            flow.distributed.init_process_group("nccl")


def test_the_sampler_deals_out_equal_shares():
    def shares(count, epoch=0, **options):
        samplers = [DistributedSampler(range(count), 3, rank, **options) for rank in range(3)]
        for sampler in samplers:
            sampler.set_epoch(epoch)
            assert len(sampler) == len(list(sampler))
        return [list(sampler) for sampler in samplers]

    assert shares(4, shuffle=False) == [[0, 3], [1, 0], [2, 1]]
    assert shares(4, shuffle=False, drop_last=True) == [[0], [1], [2]]
    assert shares(1) == [[0]] * 3 and shares(0) == [[]] * 3
    assert sorted(index for share in shares(30) for index in share) == list(range(30))
    assert shares(30, epoch=1) != shares(30) == shares(30) != shares(30, seed=5)
    with pytest.raises(ValueError, match="rank"):
        DistributedSampler(range(3), 2, 2)
