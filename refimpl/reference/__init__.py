"""The three models, as functions of (ops, weights, inputs). The axes are listed in ../weights.py."""
