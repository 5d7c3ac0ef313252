"""Lists the kernels that some code launches."""

import contextlib

from miniflow.core.call import make_plan
from miniflow.core.modes import switched
from miniflow.runtime.backend import backend_of


@contextlib.contextmanager
def launched():
    """Yields a list, which fills with (op name, step name) for each launch in the block."""
    found = []

    def note(call, *_):
        if call.view_offsets is None:
            gpu = backend_of(call.device).gpu
            plan = make_plan(call.expr, call.operands, call.outputs, call.device, gpu)
            found.extend((call.expr.name, step.name) for step in plan.steps)

    with switched(observers=(note,)):
        yield found
