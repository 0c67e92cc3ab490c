"""Frozen values and pure functions. Nothing here needs a rank.

rule        the three methods: which hashes go to which split
hashing     from ids to hashes to splits, with the kernels of the ids' device
graph       node types, edge types and anchors
inputs      every form of nodes, edges and labels, as listings
columns     which columns of a table hold nodes or edges
libraries   graphs from networkx and PyG
partition   which rank of the world holds a row
"""
