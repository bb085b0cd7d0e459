"""The predictive model: what to expect of a cell or a total at a given time, and how widely it varies.

Forecasts read it ahead, and scores measure against it. It sees each row once, and reads nothing from the window or
the solver. docs/anomalies.md describes it.

Its unit of time is the *step*: a period that is fixed on the wall clock, where the window's periods slide.
"""
