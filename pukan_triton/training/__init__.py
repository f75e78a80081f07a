"""`fit` and `solve`: training by least squares."""
