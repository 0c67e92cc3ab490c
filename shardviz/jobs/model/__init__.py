"""Frozen values and pure functions.

names        ranks in file names, kinds in torch's op names, and the user's own frames
sources      which file speaks for which rank
dump         what one flight-recorder dump is reduced to
standing     where each rank stands in each group, and in one collective
moments      dumps of an earlier run, and ops that only look finished
waits        who waits for whom, and the causes at the end of the arrows
intervals    sets of spans of time
timeline     what one profiler trace is reduced to
matching     which ranks' events are one collective, and how their clocks differ
stragglers   who is late, what that costs, and what the late rank does meanwhile
"""
