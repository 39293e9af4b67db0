"""What holds a winner back. A race stores `facts`, and `sentences` makes advice of a record.

The command line reads records without NumPy or Numba, so nothing is imported here.
"""
