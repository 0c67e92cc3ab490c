"""PyTorch's ops and collectives, in the terms of `model/`.

On a rank, for `on_rank/`:
    collectives   what each collective op is, and what it moves
    tensors       tensors and meshes
    stack         the line and module of the running op
    modules       the modules that are called, and their parameters
    patches       changes to torch that last as long as a trace
    roles         which ranks of a simulated world to trace
    internals     torch's private API that is used
Written on a rank, and read in the notebook:
    journal       a rank's entries
In the notebook:
    program       the ranks' journals as one program
    findings      PyTorch's own, and what a trace assumes
    failures      a trace that stopped, as at a collective mismatch
"""
