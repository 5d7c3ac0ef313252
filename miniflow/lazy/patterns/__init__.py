"""Patterns, which find fused ops in plain forward code. rewriter.py explains how they work."""
