"""The model for ``absent="missing"``: a Bayesian CP decomposition of the observed cells.

For a cell with rows ``a_1, ..., a_N``, one from each mode and each of `rank` numbers::

    x ~ Normal(sum(a_1 * ... * a_N), 1 / (t_1 * ... * t_N))
    a_n ~ Normal(centre_n, covariance_n)
    t_n ~ Gamma(cells_n / 2, rate=error_n / 2)

A row's *level* `t` is its share in the noise precision. Each mode learns its two priors from its rows. Variational
Bayes gives each row a Gaussian with mean `m` and covariance `C`. With ``h`` the product of a cell's other rows and
``w`` that of their levels, a row is solved from sums over its cells::

    G = sum(w * E[outer(h, h)])             b = sum(w * x * E[h])
    C = inverse(t * G + inverse(covariance))
    m = C @ (t * b + inverse(covariance) @ centre)
    t = (cells + number of its cells) / (error + sum(w * E[(x - h @ a) ** 2]))

The code keeps a component in a *lane*: a position in the rows, which is alive or free.

The other rows' covariances are in `G`. They hold back whatever the data does not support, so spare rank fits no noise.

- `sums` adds cells to `G` and `b`, and `posterior` solves rows from them, a `block` at a time.
- `priors` learns from a mode's rows, and `scouts` lets components come and go.
- `fit` sweeps over fixed cells, whose sums come from `summing`.
- `start` makes trials of such fits, each from an `outset`, and `levels` chooses whether rows get levels of their own.
"""

from tensorly_stream.models.missing.fit import MissingFit

__all__ = ["MissingFit"]
