"""Collectives as subjects describe them, and the hardware that they run on.

kinds      the kinds of collective, and the bytes that each must move
group      the ranks that take part in one
mismatch   matching the calls of ranks, and finding where they disagree
hardware   devices and links, and how long a collective takes on them
routes     what a collective asks of each kind of link
measuring  timing running ranks, to fit hardware to them
nccl_tests reading the same timings from that program's table
"""
