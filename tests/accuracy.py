"""Tolerances set by the reference's own rounding error."""

import torch


def assert_as_accurate(result, rounded, exact, what="result"):
    """`result` errs from `exact` (float64) by at most a small multiple of what `rounded`, the reference, does."""
    assert result.shape == exact.shape and result.dtype == rounded.dtype, what
    eps = torch.finfo(result.dtype).eps
    result, rounded, exact = (tensor.detach().cpu().double() for tensor in (result, rounded, exact))
    # A few elements can make the reference exact by luck, so its error counts as at least two roundings.
    for name, norm in (("maximum", lambda e: e.abs().max()), ("RMS", lambda e: e.square().mean().sqrt())):
        error, allowed = norm(result - exact), 4 * max(norm(rounded - exact), 2 * eps * norm(exact))
        assert error <= allowed, f"{what}: {name} error {error:.3g} exceeds {allowed:.3g}"
