"""Public names have docstrings, the most used ones have examples, and every example runs.

As a script, this file runs the examples: all of them, or those of the source files that are named.
"""

import collections
import doctest
import functools
import importlib
import inspect
import os
import subprocess
import sys
from pathlib import Path

import miniflow as flow
from scripts.write_reference import namespaces, public_names

PACKAGE = Path(flow.__file__).parent
MOST_USED = """
    tensor zeros ones arange randn randint cat stack matmul where sum mean max argmax topk softmax
    reshape Tensor.view transpose permute unsqueeze Tensor.to Tensor.item masked_fill
    nn.functional.gelu nn.functional.linear nn.functional.embedding nn.functional.dropout
    nn.functional.cross_entropy nn.functional.scaled_dot_product_attention manual_seed
    _C.fused_apply_rotary_emb Tensor Tensor.backward Tensor.detach no_grad autocast autograd.grad
    autograd.Function nn.Module nn.Module.state_dict nn.Parameter nn.Linear nn.Embedding
    nn.LayerNorm nn.Dropout nn.Sequential nn.ModuleList nn.Conv2d nn.CrossEntropyLoss
    nn.MultiheadAttention nn.utils.clip_grad_norm_ optim.SGD optim.AdamW
    optim.lr_scheduler.CosineAnnealingLR utils.data.DataLoader save load compile nn.Graph
"""


def is_ours(thing):
    return (getattr(thing, "__module__", None) or "").startswith("miniflow")


def function_in(member):
    """The function behind a method or a property of any kind. None for a plain attribute."""
    for holder in ("fget", "func", "__func__"):
        member = getattr(member, holder, member)
    return member if inspect.isfunction(inspect.unwrap(member)) else None


def docstring(thing):
    """A dataclass or a named tuple gets its signature as a docstring, which does not count."""
    text = thing.__doc__ or ""
    return "" if inspect.isclass(thing) and text.startswith(f"{thing.__name__}(") else text


def members(kind):
    """Each public method and property. An override shares the docstring of what it overrides."""
    for name in dir(kind):
        versions = [vars(base)[name] for base in kind.__mro__ if name in vars(base)]
        if not name.startswith("_") and versions and is_ours(function := function_in(versions[0])):
            texts = [docstring(x) for x in versions if isinstance(x, property)]
            texts += [docstring(x) for x in map(function_in, versions) if x]
            yield name, function, next(filter(None, texts), "")


def public_api():
    """Each public function, class, method and property, as (name, object, docstring)."""
    for module in namespaces(flow):
        for name in public_names(module):
            thing = getattr(module, name)
            if is_ours(thing) and (inspect.isclass(thing) or inspect.isroutine(thing)):
                yield name, thing, docstring(thing)
                if inspect.isclass(thing):
                    yield from ((f"{name}.{member}", *rest) for member, *rest in members(thing))


def source_file(thing):
    return Path(inspect.getfile(inspect.unwrap(thing))).relative_to(PACKAGE.parent).as_posix()


def test_every_public_name_has_a_docstring():
    missing = collections.defaultdict(dict)
    for name, thing, text in public_api():
        if not text.strip():
            missing[source_file(thing)].setdefault(inspect.unwrap(thing), name)
    lines = [f"{file}: {', '.join(names.values())}" for file, names in sorted(missing.items())]
    assert not len(lines), "\n".join(["these have no docstring:", *lines])


def test_the_most_used_names_have_an_example():
    things = {name: functools.reduce(getattr, name.split("."), flow) for name in MOST_USED.split()}
    assert len(things) == 60
    lines = [f"{source_file(x)}: {name}" for name, x in things.items() if ">>>" not in docstring(x)]
    assert not len(lines), "\n".join(["these have no example:", *sorted(lines)])


def test_the_examples_run(tmp_path):
    """In a process of their own, since an example may add an op or change a global setting."""
    environment = os.environ | {"PYTHONPATH": os.pathsep.join([str(PACKAGE.parent), *sys.path])}
    command = [sys.executable, __file__]
    done = subprocess.run(command, cwd=tmp_path, env=environment, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr


def examples():
    """Each docstring that has an example, once, with the file and the name that it belongs to."""
    # These include the functions that a factory makes, which doctest's own search can miss.
    found = {text: (source_file(x), name) for name, x, text in public_api() if ">>>" in text}
    for path in sorted(PACKAGE.rglob("*.py")):
        if ">>> " in path.read_text("utf-8"):
            file = path.relative_to(PACKAGE.parent)
            name = ".".join(file.with_suffix("").parts).removesuffix(".__init__")
            for test in doctest.DocTestFinder().find(importlib.import_module(name)):
                if test.examples:
                    found.setdefault(test.docstring, (file.as_posix(), test.name))
    return found


def run_examples(paths):
    runner = doctest.DocTestRunner(verbose=False, optionflags=doctest.ELLIPSIS)
    for text, (file, name) in examples().items():
        if not paths or file.startswith(tuple(paths)):
            flow.manual_seed(0)
            variables = {"flow": flow, "nn": flow.nn, "F": flow.nn.functional, "__name__": "main"}
            runner.run(doctest.DocTestParser().get_doctest(text, variables, name, file, None))
    print(f"{runner.failures} of {runner.tries} statements failed")
    return runner.failures or not runner.tries


if __name__ == "__main__":
    sys.exit(bool(run_examples(sys.argv[1:])))
