"""Exact diagonalisation in the sector of a spec, and exact sums over a variational state."""

from projdsl.exact.measurement import Measurement, measure
from projdsl.exact.memory_budget import TooLarge
from projdsl.exact.sector_scan import SectorRow, sectors
from projdsl.exact.spectrum import lowest
from projdsl.exact.vectors import ExactVector, Spectrum

__all__ = ["ExactVector", "Measurement", "SectorRow", "Spectrum", "TooLarge", "lowest", "measure", "sectors"]
