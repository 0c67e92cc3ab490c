"""Meshes, shardings, rules and reshards as frozen values. Each file imports only earlier ones.

limits      bounds on input
subaxes     `AxisRef`, an axis or a part of one, and the algebra of lists of them
export      JAX's and torch's own objects, from plain values
mesh        named axes, and the order in which ranks fill them
rule        how the dims of an op's tensors are made of factors
shapes      shapes and dtypes
boxes       which block of a tensor each rank holds
sharding    which axes split each dim
projection  from a tensor's dims to its factors, and back
move        one reshard: its bytes, its pattern, and who sends what
problem     an op with its annotations
"""
