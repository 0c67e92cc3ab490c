"""What each rank runs. Only summaries leave it.

files       finding a job's files, and reading each within the limits
unpickling  a pickle of plain values
dumps       a flight-recorder dump, in each version of its format
events      a profiler trace's events
host        what the host was doing at each moment of a trace
traces      a trace's steps, collectives and activities
recording   profiling a function
"""
