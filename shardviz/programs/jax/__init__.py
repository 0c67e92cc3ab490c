"""JAX and MLIR programs. Shardy's passes say which collectives there are; `axes` costs them.

program       the steps below, in order
module        the module, read or lowered
process       a child process, since jaxlib can abort; `passes` and `mlir_reader` run in it
snapshot      the module after the passes, as plain values
traversal     follows its values, and fills `graph` with ops that `sites` finds the lines of
op_rules      whether an op can be costed, and how to pose it to `axes`
collectives   what each one costs
xla           the collectives that XLA compiles
findings      JAX's own
internals     all of JAX's private API that is used
"""
