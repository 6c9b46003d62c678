"""The one exception that the simulator raises for a faulty program."""


class SimulationError(Exception):
    """PTX that the simulator does not understand, or whose behaviour a GPU leaves undefined."""
