from bnfold.graph.view import ABSORBERS, PRECISION_OF

UNITS = ABSORBERS
__all__ = ["PRECISION_OF", "UNITS"]
