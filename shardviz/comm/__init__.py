"""Collectives as subjects describe them: their kinds, their bytes, and whether ranks' calls match.

Nothing here communicates; `collectives` does.
"""
