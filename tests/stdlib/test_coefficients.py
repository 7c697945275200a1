"""The fitting script finds true minimax polynomials, and the library holds what it derives."""

import fit_coefficients as fitting
import mpmath
import pytest

from klc.lang.imports import library_source


def test_a_fit_meets_chebyshevs_bound():
    fit = fitting.Fit("quartic", "t^4", lambda t: t**4, lambda t: 1, (-1, 1), {"f64": 3})
    with mpmath.workprec(100):
        coefficients, error = fitting.minimax(fit, "f64")
    assert error == pytest.approx(1 / 8, rel=0.01)
    assert [float(c) for c in coefficients] == pytest.approx([-1 / 8, 0, 1, 0], abs=0.002)


def test_the_library_holds_every_fit_and_the_table():
    text = library_source("_coefficients").text
    assert fitting.inverse_pi_source() in text
    assert all(f"fn {fit.name}" in text and fit.formula in text for fit in fitting.FITS)
