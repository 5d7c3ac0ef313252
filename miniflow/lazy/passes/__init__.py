"""Passes over the whole traced instruction. lazy/pipeline.py gives their order."""
