"""The default model: least squares over all cells, of which those without an entry are zero. `loop` has its equations.

- `static` makes a whole fit. It starts from a `sketch` or a `search`, which is `condensing` a wider model.
- `progress` sweeps until the fit has settled, at first in float32 (`rough`). A sweep is `loop`, with its `solves`.
- `dense` and `sparse` are the data. Sparse entries lie in `runs` or `fibres`, and `kernels` pass over them.
"""
