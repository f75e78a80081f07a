"""The default estimators beside scikit-learn's own."""

import functools
import warnings
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np
from sklearn import datasets
from sklearn.compose import TransformedTargetRegressor
from sklearn.ensemble import HistGradientBoostingClassifier, HistGradientBoostingRegressor
from sklearn.exceptions import ConvergenceWarning, DataConversionWarning
from sklearn.model_selection import KFold, cross_val_score
from sklearn.multioutput import MultiOutputRegressor
from sklearn.neural_network import MLPClassifier, MLPRegressor
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler

from pukan_triton.sklearn import PUKANClassifier, PUKANRegressor


def skewed(rows: int = 2000) -> tuple[np.ndarray, np.ndarray]:
    """Log-normal columns of very different sizes, two of them useless, and a positive target with 10% noise."""
    random = np.random.default_rng(0)
    z = random.normal(size=(rows, 6))
    y = np.exp(0.6 * z[:, 0] + 0.4 * np.sin(2 * z[:, 1]) + 0.2 * z[:, 2] * z[:, 3] + 0.1 * random.normal(size=rows))
    return np.exp(1.5 * z) * 10.0 ** np.arange(-2, 4), 1e4 * y


def _bundled(name: str, **keywords: Any) -> Callable[[], Any]:
    return functools.partial(getattr(datasets, f"load_{name}"), return_X_y=True, **keywords)


CLASSIFICATIONS = {name: _bundled(name) for name in ("iris", "wine", "breast_cancer", "digits")}
TABLES = {
    **CLASSIFICATIONS,
    "diabetes": _bundled("diabetes", scaled=False),
    "linnerud": _bundled("linnerud"),
    "skewed": skewed,
}
ESTIMATORS = ("ours", "MLP", "gradient boosting")


def _estimator(name: str, classifies: bool, seed: int) -> Any:
    if name == "ours":
        return (PUKANClassifier if classifies else PUKANRegressor)(random_state=seed)
    if name == "gradient boosting":
        if classifies:
            return HistGradientBoostingClassifier(random_state=seed)
        return MultiOutputRegressor(HistGradientBoostingRegressor(random_state=seed))
    pipeline = make_pipeline(StandardScaler(), (MLPClassifier if classifies else MLPRegressor)(random_state=seed))
    return pipeline if classifies else TransformedTargetRegressor(pipeline, transformer=StandardScaler())


def score(estimator: str, table: str, seed: int) -> float:
    """Accuracy or R², as a mean over three folds."""
    (x, y), classifies = TABLES[table](), table in CLASSIFICATIONS
    y, folds = y if classifies else y.reshape(len(y), -1), KFold(3, shuffle=True, random_state=seed)
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", ConvergenceWarning)
        warnings.simplefilter("ignore", DataConversionWarning)  # the MLP wants a single target flat
        return float(
            cross_val_score(_estimator(estimator, classifies, seed), x, y, cv=folds, error_score="raise").mean()
        )


def scores(seeds: range, out: Path) -> list[list[str]]:
    rows = [["accuracy or R²", *ESTIMATORS]]
    for table in TABLES:
        rows.append([table, *[f"{np.median([score(name, table, seed) for seed in seeds]):.3f}" for name in ESTIMATORS]])
    return rows
