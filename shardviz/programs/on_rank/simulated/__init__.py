"""Ranks of a world that was not started.

hollow       tensors that take no memory, and how far a tensor's values can be trusted
shapes       the shapes of an op's results
values       runs each op: for real if its inputs are small and known, else for its shapes
exchange     what a collective gives back
world        makes this process one rank of a fake process group
writes       keeps such a rank from changing the user's files
forks        the process of each traced rank, and the values that they send each other
simulation   chooses ranks to trace, and checks whether made-up values matter
"""
