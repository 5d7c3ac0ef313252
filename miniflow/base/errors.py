"""The errors that miniflow raises beyond Python's own."""


class ArgumentError(RuntimeError, ValueError):
    """An op was given shapes, dtypes, devices or options that it cannot take.

    PyTorch raises RuntimeError for most of these and ValueError for some; this is both.
    """


class OutOfMemoryError(RuntimeError, MemoryError):
    """A device could not supply the memory asked for. Work can go on afterwards."""


class TracingError(RuntimeError):
    """Code inside a graph did something that a graph cannot repeat."""


def require(condition: object, message: str) -> None:
    """Check an argument. Say the requirement, then what arrived; dispatch adds the op's name."""
    if not condition:
        raise ArgumentError(message)


def type_name(value: object) -> str:
    """What to call a wrong argument. Other libraries' tensors have the same class names as ours."""
    kind = type(value)
    library = kind.__module__.partition(".")[0]
    if hasattr(kind, "__dlpack__") and library not in ("miniflow", "numpy"):
        return f"{library}'s {kind.__name__} (miniflow.from_dlpack converts it)"
    return kind.__name__
