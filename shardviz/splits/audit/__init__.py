"""Checking splits that were made elsewhere, in the same five stages as an analysis.

The attribute `shardviz.splits.audit` is the function, so reach these with `from ... import`.
"""
