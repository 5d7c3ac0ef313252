import json

import pytest

import miniflow as flow


@pytest.mark.parametrize("mode", ["eager", "lazy"])
def test_ops_and_kernels_are_timed_and_run_once(device, mode, tmp_path):
    x, total = flow.ones(64, 64, device=device), flow.zeros(64, device=device)

    def step(x):
        total.add_((x @ x).sum(0))

    run = step if mode == "eager" else flow.nn.Graph.trace(step)
    run(x)
    with flow.profiler.profile() as profile, flow.profiler.record_function("twice"):
        run(x)
        run(x)
        assert total.tolist() == [3 * 64 * 64] * 64
    run(x)
    by_op = {row.key: row for row in profile.key_averages()}
    assert [by_op[name].calls for name in ("matmul", "sum", "add_")] == [2, 2, 2]
    assert by_op["matmul"].seconds > 0
    assert "reduce" in profile.key_averages(group_by_kernel=True).table(row_limit=20)

    profile.export_chrome_trace(tmp_path / "trace.json")
    spans = json.loads((tmp_path / "trace.json").read_text())["traceEvents"]
    totals = [
        sum(s["dur"] for s in spans if s["cat"] == kind) for kind in ("op", "kernel", "block")
    ]
    assert totals == pytest.approx([totals[0]] * 3)


def test_a_notebook_shows_a_profile_as_a_table():
    with flow.profiler.profile() as profile:
        flow.extension.formula(lambda x: x * 2)(flow.tensor([1.0]))
    assert "<tr><td>&lt;lambda&gt;</td><td>1</td>" in profile._repr_html_()
