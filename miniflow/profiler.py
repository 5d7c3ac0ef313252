"""Measures the time of each op and each kernel, in eager mode and in graphs."""

from miniflow.tools.profiler import ProfilerActivity, profile, record_function

__all__ = ["ProfilerActivity", "profile", "record_function"]
