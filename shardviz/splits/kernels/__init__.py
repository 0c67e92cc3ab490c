"""Hashing ids and sorting them into splits, in four passes that give the same bits everywhere.

cpu      numba kernels, run in threads
avx512   the one vector instruction that they need and numba lacks
gpu      Triton kernels; imported only for CUDA tensors
"""
