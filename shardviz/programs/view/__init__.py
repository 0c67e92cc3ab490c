"""The programs view.

program_view   its controls and bar charts
graph_panel    the ops around one op
tables         its text blocks
"""
