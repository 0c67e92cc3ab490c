"""What runs in a cluster's own processes.

template        loads the libraries once, for local ranks to be forked from
supervisor      starts, signals and ends the processes of ranks
rank            a rank's loop, which runs one call at a time
process_group   a rank's device, and its membership of the default group
surroundings    the place, folder and `sys.path` that each call starts with
sources         the user's own modules that a rank has imported
output          what a rank prints, and how far it is
cells           the variables of `%%ranks` cells, and running such a cell
"""
