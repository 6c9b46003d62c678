"""`Float`, `UInt32` and the like: their operators, and how they are copied, stored and exchanged.

Start at `flat`, which assembles the classes.
"""
