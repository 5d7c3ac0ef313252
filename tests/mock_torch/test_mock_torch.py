"""`torch` as a name for miniflow. tests/ecosystem runs real libraries on it."""

import argparse
import importlib
import importlib.metadata
import importlib.util
import io
import os
import subprocess
import sys
import types

import pytest

import miniflow as flow
from miniflow import mock_torch


@pytest.fixture(autouse=True)
def without_pytorch(monkeypatch):
    """Another test of this process may have imported it."""
    for name in [name for name in sys.modules if name.partition(".")[0] == "torch"]:
        monkeypatch.delitem(sys.modules, name)


@pytest.fixture
def torch():
    with mock_torch.enable():
        yield importlib.import_module("torch")


def test_torch_is_miniflow_inside_the_block_alone():
    path, finders = list(sys.path), list(sys.meta_path)
    with mock_torch.enable():
        with mock_torch.enable():
            import torch.nn.functional as F
            from torch.optim.swa_utils import AveragedModel
            from torch.utils.data.distributed import DistributedSampler
        import torch

        assert torch.nn.Linear is flow.nn.Linear and F.gelu is flow.nn.functional.gelu
        assert AveragedModel is flow.optim.swa_utils.AveragedModel
        assert DistributedSampler is flow.utils.data.DistributedSampler
        assert (str(torch.float32), torch.ones(1).type()) == ("torch.float32", "torch.FloatTensor")
        assert not hasattr(flow, "xpu") and not torch.xpu.is_available()
    assert (sys.path, sys.meta_path, str(flow.float32)) == (path, finders, "miniflow.float32")
    assert not mock_torch.is_enabled() and not [x for x in sys.modules if x.startswith("torch.")]


def test_it_refuses_once_pytorch_is_imported(monkeypatch):
    monkeypatch.setitem(sys.modules, "torch", types.ModuleType("torch"))
    with pytest.raises(RuntimeError, match="already imported"):
        mock_torch.enable()
    assert not mock_torch.is_enabled()


def test_probes_get_true_answers(torch):
    assert importlib.metadata.version("torch") == torch.__version__ == torch.version.__version__
    assert torch.__version__ >= "2.6" and (2, 13) <= torch.__version__ < "10"
    assert importlib.util.find_spec("torch.nn") and not importlib.util.find_spec("torch.nothing")
    assert (torch.version.cuda is not None) == torch.cuda.is_available()
    for name in ("nothing", "lazy", "mode", "npu"):
        assert not hasattr(torch, name)


def test_flags_and_patches_reach_miniflow(torch):
    monkeypatch = pytest.MonkeyPatch()
    monkeypatch.setattr(torch.backends.cudnn, "deterministic", True)
    monkeypatch.setattr(torch.nn.init, "uniform_", lambda x, *bounds: x.data.fill_(7))
    assert flow.backends.cudnn.deterministic and flow.nn.Linear(1, 1).weight.item() == 7
    monkeypatch.undo()
    assert not torch.backends.cudnn.deterministic
    assert torch.nn.init.uniform_ is flow.nn.init.uniform_


LIBRARY = """
import torch
from torch.distributed.fsdp.wrap import size_based_auto_wrap_policy
from torch.nn.functional import ctc_loss
import torch._inductor.config

torch._inductor.config.triton.unique_kernel_names = torch._dynamo.config.suppress_errors = True

class Recurrent(torch.nn.LSTM):
    def __init__(self, graph: torch.cuda.CUDAGraph | None = None): ...

try:
    from torch import lgamma
except ImportError:
    lgamma = None
probed = hasattr(torch.nn.functional, "ctc_loss") or lgamma
"""


@pytest.mark.parametrize(
    ("use", "name"),
    [
        ("size_based_auto_wrap_policy(1)", "torch.distributed.fsdp.wrap.size_based"),
        ("torch.ones(1) * torch.fx.scale", "torch.fx.scale"),
        ("ctc_loss()", "torch.nn.functional.ctc_loss"),
        ("Recurrent()", "torch.nn.LSTM, on which Recurrent is built"),
        ("with torch.autograd.graph.save_on_cpu: pass", "save_on_cpu"),
        ("@torch.fx.symbolic_trace\ndef f(): ...", "torch.fx.symbolic_trace"),
        ("if torch._dynamo.config.verbose: pass", "torch._dynamo.config.verbose"),
        ("torch.onnx.TrainingMode.EVAL = 1", "torch.onnx.TrainingMode"),
        ("torch.ones(1).to(torch.float8_e5m2)", "torch.float8_e5m2"),
        ("torch.zeros(1, dtype=torch.uint16)", "torch.uint16"),
        ("torch.ops.aten.add(1, 2)", "torch.ops.aten.add"),
    ],
)
def test_a_placeholder_can_be_named_but_using_it_raises(use, name, torch):
    exec(LIBRARY, library := {})
    assert not library["probed"] and not isinstance(flow.nn.ReLU(), torch.nn.LSTM)
    with pytest.raises((NotImplementedError, TypeError), match=f"{name}.*is not in miniflow"):
        exec(use, library)


def test_a_custom_op_has_its_own_gradient_in_both_modes(torch):
    @torch.library.custom_op("tests::scaled", mutates_args=())
    def scaled(x, factor=2.0):
        return x * factor

    x = flow.ones(2, requires_grad=True)
    with pytest.raises(RuntimeError, match="tests::scaled has no gradient"):
        scaled(x).sum().backward()
    torch.library.register_autograd(
        "tests::scaled",
        lambda ctx, dy: (dy * ctx.factor * 10, None),
        setup_context=lambda ctx, inputs, output: setattr(ctx, "factor", inputs[1]),
    )
    for op in (scaled, flow.compile(torch.ops.tests.scaled)):
        y = op(x, factor=3.0)
        assert y.tolist() == [3, 3] and flow.autograd.grad(y.sum(), x)[0].tolist() == [30, 30]


def test_a_check_of_values_holds_in_a_graph(torch, device):
    def root(x):
        torch._check_tensor_all(x >= 0)
        return x.sqrt()

    for run in (root, flow.compile(root)):
        assert run(flow.tensor([4.0], device=device)).item() == 2
        with pytest.raises(RuntimeError, match="condition is false"):
            run(flow.tensor([-4.0], device=device)).item()


def test_pytrees_take_new_classes(torch):
    class Box:
        def __init__(self, item):
            self.item = item

    trees = torch.utils._pytree
    trees.register_pytree_node(Box, lambda x: ([x.item], None), lambda items, _: Box(*items))
    tree = {"a": [Box(1), "text"], "b": flow.ones(2).max(0)}
    mapped = trees.tree_map_only(int | flow.Tensor, lambda x: x + 1, tree)
    assert trees.tree_leaves(mapped) == [2, "text", 2, 1] and mapped["b"].values == 2


def test_vmap_maps_each_argument_along_its_own_dim(torch):
    x, y = flow.randn(3, 4), flow.randn(4, 2)
    products = torch.vmap(torch.vmap(flow.dot, (0, None)), (None, 1), out_dims=1)
    flow.testing.assert_close(products(x, y), x @ y)


def test_associative_scan_solves_a_recurrence(torch):
    from torch._higher_order_ops.associative_scan import associative_scan

    def combine(earlier, later):
        return earlier[0] * later[0], earlier[1] * later[0] + later[1]

    _, states = associative_scan(combine, (flow.full((1, 5), 2), flow.ones(1, 5)), dim=1)
    assert states.tolist() == [[1, 3, 7, 15, 31]]


def test_settings_are_saved_as_a_dict_with_a_warning(torch):
    with pytest.warns(UserWarning, match="Namespace is saved as a dict"):
        torch.save({"args": argparse.Namespace(rates=[0.1], log=sys)}, file := io.BytesIO())
    assert flow.load(io.BytesIO(file.getvalue())) == {"args": {"rates": [0.1], "log": str(sys)}}


PROGRAM = """
import sys
import sibling
import torch

class Names(torch.utils.data.Dataset):
    def __len__(self):
        return 1
    def __getitem__(self, index):
        import importlib.metadata, torch.nn
        return torch.nn.Linear.__module__, importlib.metadata.version("torch")

if __name__ == "__main__":
    workers = {"num_workers": 1, "multiprocessing_context": sys.argv[1]}
    loader = torch.utils.data.DataLoader(Names(), None, **workers)
    print(sys.argv[2:], *next(iter(loader)))
    sys.exit(3)
"""


def miniflow_run(*arguments, cwd):
    """With a decoy in PyTorch's place, which must never be imported."""
    (decoy := cwd / "installed" / "torch").mkdir(parents=True)
    (decoy / "__init__.py").write_text("raise SystemExit('the decoy was imported')")
    paths = os.pathsep.join(filter(None, [str(decoy.parent), os.environ.get("PYTHONPATH")]))
    command = [sys.executable, "-m", "miniflow", "run", *arguments]
    environment = os.environ | {"PYTHONPATH": paths}
    return subprocess.run(command, cwd=cwd, env=environment, capture_output=True, text=True)


SERVER = "spawn" if sys.platform == "win32" else "forkserver"


@pytest.mark.parametrize("start", [["code/program.py", "spawn"], ["-m", "program", SERVER]])
def test_run_starts_a_program_as_python_does_and_reaches_its_workers(start, tmp_path):
    (folder := tmp_path / "code").mkdir()
    (folder / "program.py").write_text(PROGRAM)
    (folder / "sibling.py").touch()
    done = miniflow_run(*start, "-m", "--", "--help", cwd=folder if "-m" in start else tmp_path)
    printed = "['-m', '--', '--help'] miniflow.nn.modules.linear 2.13.0+miniflow\n"
    assert (done.stdout, done.returncode) == (printed, 3), done.stderr


def test_run_leaves_a_programs_error_its_traceback(tmp_path):
    (tmp_path / "bad.py").write_text("import torch\nint('x')")
    done = miniflow_run("bad.py", cwd=tmp_path)
    assert done.returncode == 1 and 'bad.py", line 2' in done.stderr and "ValueError" in done.stderr
