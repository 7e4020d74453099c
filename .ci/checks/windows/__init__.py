"""Lattice on Windows' Python, under Wine."""
