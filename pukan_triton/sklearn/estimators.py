"""A regressor and a classifier: each the average of a few networks that hold out different rows."""

import copy
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from sklearn.base import BaseEstimator, ClassifierMixin, RegressorMixin
from sklearn.compose import make_column_transformer
from sklearn.preprocessing import OneHotEncoder
from sklearn.utils import check_random_state
from sklearn.utils.multiclass import check_classification_targets
from sklearn.utils.validation import check_is_fitted, validate_data
from torch import Tensor

from ..grid.settings import checked_count
from ..network import PUKAN
from ..training.calls import fit
from ..training.data import MOST_HELD_OUT, Table, spread
from .scaling import ColumnScaler, InputScaler

_FOLDS = 5  # each network holds out one
_DOMAIN = (-0.15, 1.15)  # the scaled columns' range, and room for new rows
_PREDICTED_ROWS = 16384  # at a time
_RATE, _BATCH, _PATIENCE = 1e-2, 128, 6  # of Adam; the last in rounds with no gain
_LEAST_GAIN = 1e-3  # in cross-entropy, or in RMS error over the targets' spread
_MANY_ROWS = 4096  # beyond which `fit` takes only so many, and Adam goes on with all of them
_MANY_WEIGHTS, _ROWS_PER_WEIGHT = 1500, 6  # beyond both, `fit` is slow and Adam does not overfit, so it works alone


class _Ensemble(BaseEstimator):
    def __init__(
        self,
        hidden_layer_sizes: Sequence[int] | None = None,
        *,
        num_centers: int = 10,
        n_estimators: int = 5,
        max_iter: int = 100,
        device: str | torch.device = "cpu",
        random_state: Any = None,
    ) -> None:
        self.hidden_layer_sizes, self.num_centers, self.n_estimators = hidden_layer_sizes, num_centers, n_estimators
        self.max_iter, self.device, self.random_state = max_iter, device, random_state

    def _train(self, network: PUKAN, training: Table, held_out: Table) -> int:
        """Returns the number of iterations."""
        raise NotImplementedError

    def _numbers(self, X: Any, y: Any = "no_validation", *, reset: bool, **checks: Any) -> Any:
        """Checked float64 arrays, with a DataFrame's columns of text or categories one-hot encoded."""
        if reset:
            dtypes = X.infer_objects().dtypes if hasattr(X, "iloc") and X.ndim == 2 else []
            labelled = [column for column, dtype in enumerate(dtypes) if dtype.kind == "O"]
            one_hot = OneHotEncoder(handle_unknown="ignore", max_categories=32, sparse_output=False)
            self.encoder_ = (
                make_column_transformer((one_hot, labelled), remainder="passthrough").fit(X) if labelled else None
            )
        if self.encoder_ is None:
            return validate_data(self, X, y, reset=reset, dtype=np.float64, **checks)
        validate_data(self, X, reset=reset, skip_check_array=True)
        return validate_data(type(self)(), self.encoder_.transform(X), y, dtype=np.float64, **checks)

    @torch.inference_mode(False)
    @torch.enable_grad()
    def _fit_networks(self, x: np.ndarray, y: Tensor, outputs: int, default_width: int, strata: np.ndarray) -> None:
        count = checked_count("n_estimators", self.n_estimators, 1, 2**16)
        checked_count("max_iter", self.max_iter, 1, 2**62)
        hidden = [default_width] if self.hidden_layer_sizes is None else np.ravel(self.hidden_layer_sizes).tolist()
        random, self.scaler_ = check_random_state(self.random_state), InputScaler().fit(x)
        table = Table(torch.tensor(self.scaler_.transform(x), dtype=torch.float32).to(self.device), y.to(self.device))
        # Dealing the rows out in the order of their targets gives each fold a fair share of every class and size.
        order = torch.from_numpy(np.lexsort((random.permutation(len(x)), strata)))
        folds = torch.arange(len(x)) % max(_FOLDS, len(x) // MOST_HELD_OUT)
        self.networks_, self.n_iter_ = [], 0
        with torch.random.fork_rng(devices=[]):
            torch.default_generator.manual_seed(int(random.randint(2**31)))
            for index in range(count):
                network = PUKAN([x.shape[1], *hidden, outputs], self.num_centers, domain=_DOMAIN, dtype=torch.float32)
                is_held = folds == index % _FOLDS
                training, held_out = table.rows(order[~is_held]), table.rows(order[is_held])
                if len(x) < 2 * _FOLDS:  # too few rows to spare any
                    training = held_out = table
                self.n_iter_ = max(self.n_iter_, self._train(network.to(self.device), training, held_out))
                self.networks_.append(network.cpu().double().eval())

    @torch.no_grad()
    def _outputs(self, x: np.ndarray) -> Tensor:
        """(networks, rows, outputs)."""
        pieces = torch.from_numpy(self.scaler_.transform(x)).split(_PREDICTED_ROWS)
        return torch.stack([torch.cat([network(piece) for piece in pieces]) for network in self.networks_])


_ARGUMENTS = """

    It takes arrays and DataFrames in any units, evens out skewed columns, and stops early on held-out rows.
    The trained `PUKAN`s are in `networks_`, and take `scaler_.transform(X)`.

    Args:
        hidden_layer_sizes: the hidden widths. None is one layer, of {width}.
        num_centers: of each edge.
        n_estimators: the number of networks that are averaged. Each holds out another fifth of the rows.
        max_iter: the most {iterations} for each network.
        device: where to train. Predictions are made on the CPU.
        random_state: a seed or a NumPy `RandomState`, for repeatable results.
    """


class PUKANRegressor(RegressorMixin, _Ensemble):
    __doc__ = "Regression with one or more targets, trained by `fit`." + _ARGUMENTS.format(width=8, iterations="steps")

    def fit(self, X: Any, y: Any) -> "PUKANRegressor":
        """Train on the rows X and their targets y, (rows,) or (rows, targets)."""
        x, y = self._numbers(X, y, reset=True, multi_output=True, y_numeric=True)
        self.target_shape_, y = y.shape[1:], np.asarray(y, np.float64).reshape(len(y), -1)
        self.target_scaler_ = ColumnScaler().fit(y)
        scaled = self.target_scaler_.transform(y)
        self._fit_networks(x, torch.tensor(scaled, dtype=torch.float32), y.shape[1], 8, strata=y[:, 0])
        # Undoing a power transform turns a mean into a median. Averaging over the misfits makes it a mean again.
        misfits = scaled - self._outputs(x).mean(0).numpy()
        self.misfits_ = np.quantile(misfits, np.arange(0.5, 16) / 16, axis=0) * self.target_scaler_.skewed_
        return self

    def predict(self, X: Any) -> np.ndarray:
        """The expected targets of the rows X."""
        check_is_fitted(self, "networks_")
        scaled = self._outputs(self._numbers(X, reset=False)).mean(0).numpy()
        outcomes = self.target_scaler_.inverse_transform((scaled + self.misfits_[:, None]).reshape(-1, scaled.shape[1]))
        return outcomes.reshape(len(self.misfits_), -1, *self.target_shape_).mean(0)

    def _train(self, network: PUKAN, training: Table, held_out: Table) -> int:
        def error(output: Tensor, y: Tensor) -> Tensor:
            return ((output - y) / unit).norm() / y.numel() ** 0.5

        rows, unit = len(training.x), spread(training.y)
        weights = sum(weight.numel() for weight in network.parameters())
        if weights > _MANY_WEIGHTS and rows > _ROWS_PER_WEIGHT * weights:
            return _descend(network, training, held_out, error, _RATE, self.max_iter)
        some = training.rows(torch.randperm(rows)[:_MANY_ROWS]) if rows > _MANY_ROWS else training
        history = fit(network, *some, steps=self.max_iter, validation=held_out, restarts=0, progress=False)
        if history.stopped == "interrupted":
            raise KeyboardInterrupt
        if rows > _MANY_ROWS:
            _descend(network, training, held_out, error, _RATE / 10, self.max_iter)
        return max(len(history) - 1, 1)

    def __sklearn_tags__(self) -> Any:
        tags = super().__sklearn_tags__()
        tags.target_tags.multi_output = True
        return tags


class PUKANClassifier(ClassifierMixin, _Ensemble):
    __doc__ = "Classification by cross-entropy and Adam." + _ARGUMENTS.format(width=32, iterations="rounds of batches")

    def fit(self, X: Any, y: Any) -> "PUKANClassifier":
        """Train on the rows X and their labels y."""
        x, y = self._numbers(X, y, reset=True)
        check_classification_targets(y)
        self.classes_, labels = np.unique(y, return_inverse=True)
        self._fit_networks(x, torch.tensor(labels), len(self.classes_), 32, strata=labels)
        return self

    def predict_proba(self, X: Any) -> np.ndarray:
        """For each row of X, the probability of each of `classes_`."""
        check_is_fitted(self, "networks_")
        return self._outputs(self._numbers(X, reset=False)).softmax(-1).mean(0).numpy()

    def predict(self, X: Any) -> np.ndarray:
        """The likeliest label for each row of X."""
        likeliest = self.predict_proba(X).argmax(1)
        return self.classes_[likeliest]

    def _train(self, network: PUKAN, training: Table, held_out: Table) -> int:
        return _descend(network, training, held_out, F.cross_entropy, _RATE, self.max_iter)


def _descend(network: PUKAN, training: Table, held_out: Table, loss: Callable, rate: float, rounds: int) -> int:
    """Adam, in rounds of batches. It ends with the weights of least held-out loss, and returns the rounds it took."""

    @torch.no_grad()
    def held_out_loss() -> float:
        return float(loss(network(held_out.x), held_out.y))

    optimiser, rows = torch.optim.Adam(network.parameters(), rate, fused=True), len(training.x)
    batches = min(max(rows // _BATCH, 10), 200)
    best, least, best_round = copy.deepcopy(network.state_dict()), held_out_loss(), 0
    for this_round in range(1, rounds + 1):
        for batch in torch.randint(rows, (batches, _BATCH)):
            optimiser.zero_grad()
            loss(network(training.x[batch]), training.y[batch]).backward()
            optimiser.step()
        if (latest := held_out_loss()) < least - _LEAST_GAIN:
            best, least, best_round = copy.deepcopy(network.state_dict()), latest, this_round
        elif this_round - best_round >= _PATIENCE:
            break
        elif rows > _MANY_ROWS and (this_round - best_round) % 2 == 0:  # here the batches' noise is what limits it
            optimiser.param_groups[0]["lr"] /= 3
    network.load_state_dict(best)
    return this_round
