"""Determinant and Pfaffian networks for fermions.

Names load on first use, so that checking a run file needs no JAX.
"""

import importlib
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from projdsl.models.initialization import mean_field_start as mean_field_start
    from projdsl.models.initialization import warm_start as warm_start
    from projdsl.models.mean_field import hartree_fock as hartree_fock
    from projdsl.models.pairing import PairingBackflow as PairingBackflow
    from projdsl.models.pfaffian import JastrowPfaffian as JastrowPfaffian
    from projdsl.models.slater import JastrowSlater as JastrowSlater
    from projdsl.models.slater import SlaterBackflow as SlaterBackflow

_LAZY_EXPORTS = {
    "JastrowPfaffian": "pfaffian",
    "JastrowSlater": "slater",
    "PairingBackflow": "pairing",
    "SlaterBackflow": "slater",
    "hartree_fock": "mean_field",
    "mean_field_start": "initialization",
    "warm_start": "initialization",
}

__all__ = [*_LAZY_EXPORTS]


def __getattr__(name: str) -> Any:
    if name not in _LAZY_EXPORTS:
        raise AttributeError(f"module 'projdsl.models' has no attribute {name!r}")
    return getattr(importlib.import_module(f"projdsl.models.{_LAZY_EXPORTS[name]}"), name)


def __dir__() -> list[str]:
    return __all__
