"""Random programs that run on mxrec and on a dense Keras twin, and must end alike.

`python -m tests.twins FIRST COUNT` runs the programs of that many seeds.
"""
