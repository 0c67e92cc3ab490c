"""A program as plain values, the same for both frameworks.

program   its collectives, ops, edges and parameters
names     modules' names folded into patterns
lines     places in the user's own code
"""
