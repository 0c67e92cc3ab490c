"""Checking splits that were made elsewhere, in the same stages as an analysis."""
