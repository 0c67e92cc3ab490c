"""A program in many settings, each traced and estimated.

analysis   `sweep`, which turns settings into calls
outcomes   making those calls, several at a time
report     the table of settings, best first
"""
