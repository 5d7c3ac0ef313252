"""`explain`, the profiler and the compiler's report. They watch the engine, which never imports
them."""
