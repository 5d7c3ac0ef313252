"""Rules that find fused ops in plain forward code. lazy/rewriter.py says how they work."""
