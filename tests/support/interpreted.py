"""The reference interpreter, in the place of machine code."""

import numpy as np

from tracejit.ir.interpreter import interpret
from tracejit.ir.kernel import Role
from tracejit.runtime.device import Executable


class InterpretedExecutable(Executable):
    def __init__(self, kernel):
        self.kernel = kernel

    def bind(self, sizes, tasks, workers):
        def run(buffers, scalars):
            arguments = []
            values = [*sizes, *buffers, *scalars]
            for parameter, value in zip(self.kernel.parameters, values, strict=True):
                dtype = parameter.dtype
                if parameter.role is Role.SIZE:
                    arguments.append(np.array([value], dtype.numpy))
                elif parameter.role is Role.SCALAR:
                    arguments.append(np.frombuffer(value, dtype.numpy))
                else:
                    memory = value.block[1]
                    if parameter.role is Role.SCRATCH:
                        memory[:] = 0xA5
                    arguments.append(memory[: len(memory) & -dtype.size].view(dtype.numpy))
            interpret(self.kernel, arguments, tasks, workers)

        return run
