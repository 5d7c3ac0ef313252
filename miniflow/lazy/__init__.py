"""Lazy mode: trace a function once, rewrite what it did, and replay that from one arena."""
