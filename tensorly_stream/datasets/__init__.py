"""Data to try things on: a year of real flights, generated streams, and FROSTT files."""

from tensorly_stream.datasets._flights import load_flights
from tensorly_stream.datasets._planted import make_stream
from tensorly_stream.datasets._tns import read_tns

__all__ = ["load_flights", "make_stream", "read_tns"]
