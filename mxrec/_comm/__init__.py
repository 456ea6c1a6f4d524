"""Ranks, and the collectives between them over MPI. It knows NumPy arrays only."""
