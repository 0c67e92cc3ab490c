"""The views of a hang and of a profile.

wait_graph     who waits for whom, with equal ranks folded
hang_view      that picture, and where ranks stand in their groups
profile_view   each rank's step, its lateness at each collective, and why it is late
"""
