"""The Poisson and missing-cells models as they grow. Each keeps a record for every slice."""
