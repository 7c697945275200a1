"""KL beside its peers. `python -m benchmarks --help` lists the sections and the options.

The process that you start only gives orders and writes results. Whatever runs native code does so
in a `benchmarks.worker.ProbeProcess`, so a crash or a hang costs one figure and not the run.
"""
