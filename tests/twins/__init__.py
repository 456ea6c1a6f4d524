"""Random programs that run on mxrec and on a dense Keras twin, and must end alike.

From tests/, `PYTHONPATH=.. python -m twins FIRST COUNT` runs the programs of that many seeds.
"""
