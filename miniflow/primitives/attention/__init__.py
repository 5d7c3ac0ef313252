"""The attention primitive: a `Problem` describes a call, and each device's planner runs it."""
