"""Meshes, shardings and rules as Shardy, JAX and DTensor write them.

forms       `as_mesh`, `as_sharding` and `as_rule`, which take every notation
shardy      text, by the grammar in shardy.lark
frameworks  tuples, JAX's objects and DTensor's
"""
