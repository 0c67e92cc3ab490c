"""The ways to give each factor of an op its axes.

registry  the strategies by name
shardy    Shardy's own choice, and its two earlier rules
batching  its way to hand on the axes of a factor that must be whole
reshapes  its path for a reshape whose axes overflow a factor
search    the cheapest assignment, by branch and bound
steps     the record of why each factor got its axes
"""
