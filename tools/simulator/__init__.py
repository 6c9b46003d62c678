"""A warp-accurate PTX simulator, for testing generated code without a GPU. See the README."""

from tools.simulator.errors import SimulationError
from tools.simulator.memory import Memory
from tools.simulator.module import Entry, Module

__all__ = ["Entry", "Memory", "Module", "SimulationError"]
