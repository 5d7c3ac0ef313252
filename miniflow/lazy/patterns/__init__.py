"""Rules that find fused ops in plain forward code. lazy/patterns/rewriter.py says how they work."""
