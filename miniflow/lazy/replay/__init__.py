"""Lays a finished program out in one arena, and runs it."""
