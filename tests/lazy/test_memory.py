"""The arena and the second stream, planned here for a transformer's training step."""

import itertools

import pytest
from graphs import Training, program_of

import miniflow as flow
from benchmarks.workloads import make_model
from miniflow.lazy.replay import overlap as overlapping
from miniflow.lazy.replay.executor import plan_of
from miniflow.lazy.replay.memory import find_blocks, place
from miniflow.lazy.replay.overlap import choose_side_work
from miniflow.runtime.plan import Plan


def traced(layers, checkpointed=False):
    model = make_model(flow, f"{layers},2,32,64,4,19,48", checkpointed=checkpointed)
    graph = Training(model, flow.optim.AdamW(model.parameters()))
    graph(*flow.randint(19, (2, 4, 64)))
    program = program_of(graph)
    plan = Plan(flow.device("cpu"), None, 0, 0)
    plan.scratch([64], flow.float32)
    return program, find_blocks(program, [plan] * len(program.instructions), in_place=True)


def peak(blocks):
    moments = {block.first for block in blocks}
    return max(sum(b.nbytes for b in blocks if b.first <= at <= b.last) for at in moments)


@pytest.mark.parametrize("checkpointed", [False, True])
@pytest.mark.parametrize("small", [0, 1 << 14])
def test_side_ops_cost_little_memory_and_share_none_with_the_ops_beside_them(
    checkpointed, small, monkeypatch
):
    monkeypatch.setattr(overlapping, "_SMALL", small)
    program, blocks = traced(3, checkpointed)
    before = peak(blocks.distinct())
    plans = [plan_of(step, flow.device("cpu"), None) for step in program.instructions]
    chosen = choose_side_work(program, plans, blocks)
    assert len(chosen) > 10 and before <= peak(blocks.distinct()) <= before + small
    assert any(work.first_step for work in chosen.values())  # the second stage of a sum
    assert before <= place(blocks.distinct(), reuse=True) <= 1.05 * before + 2 * small

    def overlap(some, others):
        pairs = itertools.product(some, others)
        return any(
            a.offset < b.offset + b.nbytes and b.offset < a.offset + a.nbytes for a, b in pairs
        )

    def used_and_written(position, first_step=0):
        step = program.instructions[position]
        read, made = step.reads(), step.defines()
        if first_step:
            read, made = [], [step.outputs[k].value for k in plans[position].tail.outputs]
        return blocks.used_at(position, read + made), blocks.used_at(position, made)

    for position, work in chosen.items():
        used, written = used_and_written(position, work.first_step)
        beside = range(position + 1, position + work.leeway)
        for others_used, others_written in map(used_and_written, beside):
            assert not overlap(used, others_written) and not overlap(written, others_used)


def test_a_checkpointed_block_keeps_only_its_input():
    def kept_for_backward(layers):
        program, blocks = traced(layers, checkpointed=True)
        turn = next(i for i, step in enumerate(program.instructions) if step.in_backward)
        return sum(b.nbytes for b in blocks.distinct() if b.first < turn <= b.last)

    assert kept_for_backward(3) - kept_for_backward(2) == 4 * 64 * 32 * 4
