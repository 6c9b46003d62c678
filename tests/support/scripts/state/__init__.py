"""Random scripts that keep their state in Python objects, around masked code, `freeze` and threads.

`things` has the classes and helpers that scripts use, `grammar` the ways to hold and reach a value,
`drawing` writes a script, `model` runs one lane in plain Python, and `running` compares the two.
"""
