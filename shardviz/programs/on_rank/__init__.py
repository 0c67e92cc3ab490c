"""What each rank runs to trace PyTorch code.

tracing        what `trace` asks of a rank
running        the function or script, under all that follows
script         a training script as a function
steps          where its steps end
recorder       the dispatch mode that sees every op, and writes the journal
data_flow      which op made each tensor
observer       what else is told of the ops, with `waits` and `streams`
gpu_stand_in   code for GPUs on the CPU, with `attention`
call_check     stops a real rank before a collective that does not match the others'
declarations   what else ranks must agree on
simulated/     ranks of a world that was not started
"""
