"""JAX and MLIR programs. Shardy's passes say which collectives there are; `axes` prices them.

In a child process, `passes` turns a module into a `snapshot`. Here, `walk` turns that into records.
"""
