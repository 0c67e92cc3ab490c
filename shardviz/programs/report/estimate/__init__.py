"""A program's memory and time on stated hardware.

estimate_report   the report on one program
frames, findings  what it holds
"""
