"""The loops that touch every id. They take plain arrays, and import nothing else of buckets.

- `inputs`: routes and a jagged batch, as the kernels read them.
- `cpu`: routing and bucketizing, in numba.
- `gpu`: bucketizing, in Triton. It is imported only when a CUDA tensor is met.
- `cpu_counting`: counting loads and distinct ids for an analysis, in numba.
- `hashing`: the hash that picks held-out rows and spreads ids.
"""
