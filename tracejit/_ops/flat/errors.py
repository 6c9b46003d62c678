"""Exceptions for bad input. Each is also a `RuntimeError`, which Dr.Jit programs expect."""


class OperandError(TypeError, RuntimeError):
    """An operation has no meaning for these types."""


class SizeError(ValueError, RuntimeError):
    """A size is impossible, or does not match another."""


class RangeError(OverflowError, TypeError, RuntimeError):
    """A Python integer does not fit the type that it must take."""


class ComponentError(AttributeError, IndexError, RuntimeError):
    """A nested array does not have the components that were named."""
