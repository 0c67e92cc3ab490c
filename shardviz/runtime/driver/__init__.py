"""The notebook's side of a cluster.

coordinator   keeps the ranks started and in one group, and makes each call
pool          a slot for each rank; `local` and `remote` (torchrun) fill the slots
call          one call's requests and replies
faults        frees the ranks after a fault, and says whose it was
stacks        the ranks' stacks and tracebacks as text
transcript    what the ranks print, folded
progress      the progress bar
status        the report of a cluster
arguments     `PerRank`, and the checks of a cluster's options
"""
