"""The errors that miniflow raises beyond Python's own."""


class ArgumentError(RuntimeError, ValueError):
    """An op was given shapes, dtypes, devices or options that it cannot take.

    PyTorch raises RuntimeError for most of these and ValueError for some; this is both.
    """


class OutOfMemoryError(RuntimeError, MemoryError):
    """A device could not supply the memory asked for. Work can go on afterwards."""


class TracingError(RuntimeError):
    """Code inside a graph did something that a trace cannot record, such as calling `item()`."""


class ReplayError(TracingError):
    """Traced code had a side effect that a replay could not repeat, so the call runs eagerly."""


def require(condition: object, message: str) -> None:
    """Raise ArgumentError with `message` unless `condition` holds.

    A message states the requirement and then the actual value. Dispatch adds the op's name.
    """
    if not condition:
        raise ArgumentError(message)


def type_name(value: object) -> str:
    """The name of a value's type, for an error message.

    Another library's tensor gets the library's name too, since its class is also called Tensor.
    """
    kind = type(value)
    library = kind.__module__.partition(".")[0]
    if hasattr(kind, "__dlpack__") and library not in ("miniflow", "numpy"):
        return f"{library}'s {kind.__name__} (miniflow.from_dlpack converts it)"
    return kind.__name__
