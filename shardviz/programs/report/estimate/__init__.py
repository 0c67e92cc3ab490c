"""A program's memory and time on stated hardware, and the same over many settings.

estimate_report   the report on one program
frames, findings  what it holds
sweep_report      the report on many settings
"""
