"""The table of ops. Each file here adds the cases of one family, by calling `case`.

test_ops.py runs every case over device, dtype and mode; test_cuda_compile.py compiles its kernels
without a GPU; parity/test_ops_against_torch.py runs it in PyTorch as well.
"""

import importlib
import pkgutil
import zlib
from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

FLOATS = ("float64", "float32", "bfloat16", "float16")
INTEGERS = ("int64", "int32", "int8", "uint8")
NUMBERS = FLOATS + INTEGERS
ALL = (*NUMBERS, "bool")


@dataclass(frozen=True)
class Case:
    name: str
    # call(framework, *tensors, **options) -> a tensor or a tuple of them
    call: Callable
    # reference(*float64 or integer arrays, **options) -> the same, in NumPy
    reference: Callable
    # inputs(Draw) -> a list of operands, and optionally a dict of options after them. float64
    # arrays take the dtype under test; other arrays keep theirs; anything else passes as it is.
    inputs: Callable
    dtypes: tuple = FLOATS
    cuda_dtypes: tuple | None = None  # where the GPU supports fewer
    gradient: bool = True
    second_gradient: bool = True
    lazy: bool = True  # False where the result's shape depends on the data
    in_torch: bool = True
    draws: int = 4
    roundings: int = 1  # how many times the op's definition rounds to the dtype along the way


CASES = {}


def case(name, call, reference, inputs, dtypes=FLOATS, **settings):
    assert name not in CASES, f"two cases are called {name}"
    CASES[name] = Case(name, call, reference, inputs, dtypes, **settings)


class Draw:
    """Seeded sizes and values. Odd, single and empty sizes come up often."""

    def __init__(self, name, dtype, number):
        self.rng = np.random.default_rng([zlib.crc32(f"{name} {dtype}".encode()), number])
        self.dtype, self.number = dtype, number

    def integer(self, low, high):
        """From low to high, both included."""
        return int(self.rng.integers(low, high + 1))

    def choice(self, *options):
        return options[self.rng.integers(len(options))]

    def flag(self):
        return self.choice(False, True)

    def size(self, least=0):
        return max(least, self.choice(0, 1, 1, 2, 3, 3, 4, 5, 7, 8, 8, 16, 17, 24))

    def shape(self, ndim=None, least=0):
        """The first draw of a case is never empty, and is long enough to leave the short paths."""
        ndim = self.integer(0, 4) if ndim is None else ndim
        if self.number:
            return tuple(self.size(least) for _ in range(ndim))
        sizes = [self.integer(max(least, 2), max(least, 4)) for _ in range(ndim)]
        if ndim:
            sizes[self.choice(-1, -1, 0)] = self.choice(520, 1031)
        return tuple(sizes)

    def values(self, shape=None, low=-2.0, high=2.0):
        """Values of the dtype under test. Integers span a few times as much."""
        shape = self.shape() if shape is None else shape
        if self.dtype in FLOATS:
            return np.asarray(self.rng.uniform(low, high, shape))
        least = np.ceil(4 * low) if self.dtype not in ("uint8", "bool") else float(low > 0)
        most = 1 if self.dtype == "bool" else np.floor(4 * high)
        return np.asarray(self.rng.integers(least, most + 1, shape), np.float64)

    def mask(self, shape):
        return np.asarray(self.rng.random(shape) < 0.5)

    def indices(self, shape, bound, dtype=np.int64):
        return np.asarray(self.rng.integers(0, max(bound, 1), shape), dtype)

    def broadcastable_to(self, shape):
        kept = shape[self.choice(0, 0, self.integer(0, len(shape))) :]
        return tuple(self.choice(size, size, size, 1) for size in kept)

    def axis(self, ndim):
        return self.integer(-max(ndim, 1), max(ndim, 1) - 1)


for _module in pkgutil.iter_modules(__path__):
    importlib.import_module(f"{__name__}.{_module.name}")
