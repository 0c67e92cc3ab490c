"""What each rank runs to trace PyTorch code.

tracing      the three steps that `trace` asks of a rank
recorder     the dispatch mode that sees every op, and writes the journal
call_check   stops a rank before a collective that does not match the others'
fake_world   rank 0 of a world that was not started
"""
