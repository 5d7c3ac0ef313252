"""Passes over the whole traced step. lazy/pipeline.py gives their order."""
