"""The porting kit: name every tensor of a run, and find where and why a port's tensors differ.

steps.py names the tensors, and stages.py cuts a model into pieces that can be run again. record.py writes a
trace, and dump.py reads a port's. measure.py finds where it diverges, diagnose.py tries mistakes.py there,
and verdict.py makes the report. vectors.py writes test vectors. What one family needs is in its own trace.py.
"""
