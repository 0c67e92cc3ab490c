"""The ops that shardviz knows.

products        the rules of einsum, matmul, elementwise ops and convolution
rearrangements  the rules of reshape, transpose, sort, gather and the like
builder         what the functions that make rules share
execution       the data of a run, and the ops on whole tensors or on tiles
"""
