"""Tracing PyTorch code.

On each rank a `recorder` sees every op, reads the `stack` for its line and module, and writes
`entries` to a `journal`, which outlives a hang or an abort. Before a collective is issued, the
ranks check their `agreement` on it. The notebook does the `merging`, and finds any `parting`.
"""
