"""Random numbers. The generators with a stream in each lane are in the type modules."""

from tracejit.random.generator import Generator, Philox4x32Generator

__all__ = ["Generator", "Philox4x32Generator"]

# Pickles name a class by its module. Those of version 1 may also name `generator`, so it stays.
Generator.__module__ = Philox4x32Generator.__module__ = __name__
