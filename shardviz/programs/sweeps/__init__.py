"""A program in many settings, each traced and estimated.

analysis   `sweep`, which turns settings into calls
report     the table of settings, best first
"""
