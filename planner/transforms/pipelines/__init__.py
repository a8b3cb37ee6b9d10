"""Turns scans over layers into pipelines, as one program that all devices run.

Each of `S` stages has a block of the layers, and the batch has `M` parts. A scan becomes a loop of
`M + S - 1` *ticks*. At tick `t`, stage `s` runs its layers on part `t - s`, and hands the carry on.
A reversed scan, as a backward pass is, counts the same ticks down, so what the forward pass stored
at a tick is read at that tick, by that stage. A stage with no such part is idle: it computes, and
its results are thrown away.
"""
