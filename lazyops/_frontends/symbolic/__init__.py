"""Formulas to and from sympy. These modules import sympy, so they are imported only when they are needed."""
