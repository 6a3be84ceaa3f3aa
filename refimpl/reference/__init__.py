"""The maths of the models, in the Python array API standard. This folder can be copied out whole.

Read in this order: weights.py, ops.py, mel.py, layers.py, then a model, then sampling.py and generate.py.
Nothing here writes into an array, so the code also runs under `jax.jit` and can be differentiated.
"""
