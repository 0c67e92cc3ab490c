"""The ways to give each factor of an op its axes.

registry  the strategies by name
shardy    Shardy's own choice, and its two earlier rules
search    the cheapest assignment, by branch and bound
steps     the record of why each factor got its axes
"""
