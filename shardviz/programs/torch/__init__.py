"""PyTorch's ops and collectives, in the terms of `model/`.

On a rank, for `on_rank/`:
    collectives   what each collective op is, and what it moves
    tensors       tensors and meshes
    stack         the line and module of the running op
    internals     all of torch's private API that is used
Written on a rank, and read in the notebook:
    journal       a rank's entries
In the notebook:
    program       the ranks' journals as one program, with PyTorch's own findings
    failures      a trace that stopped, as at a collective mismatch
"""
