"""The connections among the notebook, the supervisors and the ranks.

messages        what they say to each other
serialization   users' functions and values as bytes
channel         messages over a socket
handshake       the notebook's port, and the proof that a caller holds the token
token_file      how the token reaches other machines
"""
