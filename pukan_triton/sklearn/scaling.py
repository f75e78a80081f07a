"""Columns of any size and skew, spread evenly enough for a grid."""

import numpy as np
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import MinMaxScaler, PowerTransformer, StandardScaler

_SKEWED = 1.0  # the third standardised moment from which a column is transformed
_FEWEST_VALUES = 20  # distinct ones, for a column's skew to matter
_CROWDED = 0.15  # of a column's range. If the middle 80% of its values span less, they fall between two centres
_LEVELS = np.linspace(0, 1, 33)  # of the quantiles that spread such a column


class ColumnScaler:
    """Maps each column's training range to (0, 1), through a power transform if the column is skewed.

    Values of a skewed column are kept inside that range in both directions, since the transform may end just beyond.
    """

    def fit(self, x: np.ndarray) -> "ColumnScaler":
        self.least_, self.most_ = x.min(0), x.max(0)
        distinct = 1 + np.count_nonzero(np.diff(np.sort(x, 0), axis=0), 0)
        skew = np.mean(StandardScaler().fit_transform(x) ** 3, 0)
        self.skewed_ = (abs(skew) > _SKEWED) & (distinct >= _FEWEST_VALUES)
        is_ratio = (self.least_ > 0) & (self.most_ > 3 * self.least_)  # so that a logarithm could help
        groups = [
            (self.skewed_ & is_ratio, [StandardScaler(with_mean=False), PowerTransformer("box-cox")]),
            (self.skewed_ & ~is_ratio, [StandardScaler(), PowerTransformer("yeo-johnson")]),
            (~self.skewed_, [StandardScaler()]),
        ]
        self.groups_ = [
            (columns, make_pipeline(*steps, MinMaxScaler()).set_output(transform="default").fit(x[:, columns]))
            for columns, steps in groups
            if columns.any()
        ]
        return self

    def transform(self, x: np.ndarray) -> np.ndarray:
        x = np.where(self.skewed_, x.clip(self.least_, self.most_), x)
        for columns, pipeline in self.groups_:
            x[:, columns] = pipeline.transform(x[:, columns])
        return x

    def inverse_transform(self, x: np.ndarray) -> np.ndarray:
        x = np.where(self.skewed_, x.clip(0, 1), x)
        for columns, pipeline in self.groups_:
            x[:, columns] = pipeline.inverse_transform(x[:, columns])
        return x


class InputScaler(ColumnScaler):
    """Also spreads columns that outliers or two heavy tails have crowded: each value moves halfway to its rank."""

    def fit(self, x: np.ndarray) -> "InputScaler":
        super().fit(x)
        scaled, self.quantiles_ = super().transform(x), {}
        low, high = np.quantile(scaled, [0.1, 0.9], axis=0)
        for column in np.flatnonzero((high > low) & (high - low < _CROWDED)):
            quantiles, first = np.unique(np.quantile(scaled[:, column], _LEVELS), return_index=True)
            self.quantiles_[column] = quantiles, _LEVELS[first]
        return self

    def transform(self, x: np.ndarray) -> np.ndarray:
        x = super().transform(x)
        for column, (quantiles, levels) in self.quantiles_.items():
            x[:, column] = (x[:, column] + np.interp(x[:, column], quantiles, levels)) / 2
        return x
