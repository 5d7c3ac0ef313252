"""`explain`, the profiler and the compiler's report. The engine never imports these tools."""
