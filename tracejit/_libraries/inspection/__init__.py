"""Looking at a running program: its arrays, its graphs, and its place on a profiler's timeline.

Nothing here evaluates an array, and tracing keeps no records for it. Start at `census.py`.
"""
