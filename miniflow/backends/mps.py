"""Apple's GPUs, which miniflow does not run on."""


def is_available() -> bool:
    return False


is_built = is_available
