"""The three models, each in a folder with its formulas, and how each is fitted to fixed data.

Each line imports only from those below it.

- `sources` opens any input as a model's data. `engine` makes a whole fit of `poisson` or `missing`, and `scores`
  judges one.
- `squared`, `poisson` and `missing` are the models.
- `cells` and `groups` hold the data of the last two, `products` and `residuals` are passes over it, and `progress` is
  their loop over sweeps.
- `options`, `packing`, `algebra` and `tall` serve all three.
"""
