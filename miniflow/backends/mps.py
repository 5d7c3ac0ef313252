"""Apple's GPUs, which miniflow does not run on."""


def is_available() -> bool:
    """Always False, because miniflow has no backend for Apple's GPUs."""
    return False


is_built = is_available
