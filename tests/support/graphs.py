"""Small helpers for the tests of lazy mode."""

import miniflow as flow


class Training(flow.nn.Graph):
    def __init__(self, model, optimizer, scheduler=None):
        super().__init__()
        self.model = model
        self.add_optimizer(optimizer, lr_sch=scheduler)

    def build(self, *batch):
        loss = self.model(*batch)
        loss.backward()
        return loss


def eager_step(model, optimizer, *batch):
    optimizer.zero_grad()
    loss = model(*batch)
    loss.backward()
    optimizer.clip_grad()
    optimizer.step()
    return loss.detach()


def program_of(graph):
    return graph._function.executables[0][1].compiled.program


def op_names(graph):
    return [instruction.expr.name for instruction in program_of(graph).instructions]


def trace_count(graph):
    return len(graph._function.executables)


def lazy_function(compiled):
    return compiled._function if isinstance(compiled, flow.nn.Graph) else compiled.debug.__self__


def counts(compiled):
    """The traces that a graph or a compiled function keeps, and its eager calls."""
    function = lazy_function(compiled)
    return len(function.executables), function.eager_calls
