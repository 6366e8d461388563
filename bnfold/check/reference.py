"""Checking a model against what some other program computed."""

from typing import Any

import numpy as np

from bnfold.algebra.precision import PRECISIONS
from bnfold.check.findings import compare, nudged
from bnfold.check.probes import DEFAULT_TOLERANCE, Probe
from bnfold.check.runtime import Feeds, RunFailed, Runtime
from bnfold.errors import CouldNotVerify
from bnfold.files.load import ModelFile
from bnfold.reports import VerifyReport


def check_against(
    file: ModelFile, samples: list[Feeds], expected: list[dict[str, Any]], tolerance: float | None = None
) -> VerifyReport:
    """Compare a model's outputs with what some other program computed."""
    precisions = {name: PRECISIONS.get(np.asarray(array).dtype) for name, array in expected[0].items()}
    defaults = {name: precision.tolerance if precision else DEFAULT_TOLERANCE for name, precision in precisions.items()}
    tolerances = defaults if tolerance is None else dict.fromkeys(defaults, tolerance)
    probes = [Probe(name, name, "output") for name in tolerances]
    try:
        session = Runtime().open(file)
        got = [session.run(sample) for sample in samples]
        findings = compare(probes, samples, expected, got, tolerances)
        if findings.failures and tolerance is None:
            moved = [session.run(sample) for sample in nudged(samples, max(defaults.values()))]
            findings = findings.allowing_for(compare(probes, samples, got, moved, tolerances))
    except CouldNotVerify as failure:
        return VerifyReport("different" if isinstance(failure, RunFailed) else "could not verify", str(failure))
    return findings.report(findings.is_informative)
