"""Altair charts, and the data and text formatting that they share with the report.

The modules `data`, `loading` and `formatting` do not need the `plot` extra. The others import
Altair, so `fitexpr.api` imports them only when a chart is requested.
"""
