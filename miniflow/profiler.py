"""Where the time goes: by op and by kernel, in eager and in lazy mode."""

from miniflow.tools.profiler import ProfilerActivity, profile, record_function

__all__ = ["ProfilerActivity", "profile", "record_function"]
