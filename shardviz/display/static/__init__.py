"""The forms of a view that need no kernel: the card, the plotly figure and the offline page."""
