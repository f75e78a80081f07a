"""scikit-learn estimators. They need the `sklearn` extra."""

try:
    from .estimators import PUKANClassifier, PUKANRegressor
except ModuleNotFoundError as error:
    raise ImportError(f"{error}. The estimators need it: pip install scikit-learn") from error

__all__ = ["PUKANClassifier", "PUKANRegressor"]
