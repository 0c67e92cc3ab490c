"""Collectives as subjects describe them. Nothing here communicates; `collectives` does.

kinds      the kinds of collective, and the bytes that each must move
group      the ranks that take part in one
mismatch   matching the calls of ranks, and finding where they disagree
"""
