"""The scikit-learn estimators."""

import numpy as np
import pandas
import pytest
import torch
from sklearn.datasets import load_wine
from sklearn.decomposition import PCA
from sklearn.model_selection import GridSearchCV, train_test_split
from sklearn.pipeline import make_pipeline
from sklearn.utils.estimator_checks import check_estimator

from bench.fitting.tables import skewed
from pukan_triton.sklearn import PUKANClassifier, PUKANRegressor


@pytest.mark.filterwarnings("ignore::sklearn.exceptions.SkipTestWarning")
@pytest.mark.parametrize("kind", [PUKANRegressor, PUKANClassifier])
def test_scikit_learns_own_checks_pass(kind):
    check_estimator(kind((4,), num_centers=5, n_estimators=1, max_iter=5))


def test_skewed_columns_and_targets_are_fitted_and_far_rows_stay_finite():
    x, unseen_x, y, unseen_y = train_test_split(*skewed(800), random_state=0)
    state = torch.get_rng_state()
    model = PUKANRegressor(n_estimators=2, random_state=0).fit(x, y)
    assert model.score(unseen_x, unseen_y) > 0.9 and model.n_iter_ < model.max_iter
    assert np.isfinite(model.predict([[-1e30] * 6, [0] * 6, [1e30] * 6])).all()
    assert torch.equal(torch.get_rng_state(), state)


def test_a_noisy_skewed_target_is_predicted_by_its_mean_not_its_median():
    random = np.random.default_rng(0)
    x, y = random.normal(size=(1000, 1)), np.exp(random.normal(size=1000))
    assert PUKANRegressor(n_estimators=1, random_state=0).fit(x, y).predict(x).mean() == pytest.approx(
        y.mean(), rel=0.1
    )


def test_a_frame_with_categories_is_taken_as_it_is():
    random = np.random.default_rng(0)
    frame = pandas.DataFrame({"size": random.uniform(1e6, 2e6, 200), "colour": random.choice(["red", "blue"], 200)})
    y = frame["size"] * np.where(frame["colour"] == "red", 1, -1)
    model = PUKANRegressor(n_estimators=1, random_state=0).fit(frame[:150], y[:150])
    assert model.score(frame[150:], y[150:]) > 0.999 and list(model.feature_names_in_) == ["size", "colour"]
    assert np.isfinite(model.predict(frame[:2].assign(colour="green"))).all()


def test_a_grid_search_over_a_pipeline_classifies_raw_rows_with_named_labels():
    x, y = load_wine(return_X_y=True, as_frame=True)
    pipeline = make_pipeline(PCA(), PUKANClassifier(n_estimators=1, max_iter=10, random_state=0))
    search = GridSearchCV(pipeline, {"pukanclassifier__num_centers": [4, 8]}, cv=2).fit(x, np.array(["a", "b", "c"])[y])
    assert search.best_score_ > 0.85 and set(search.predict(x)) == {"a", "b", "c"}


def test_columns_with_two_heavy_tails_keep_their_detail():
    x = np.random.default_rng(0).standard_t(1.5, size=(1500, 2))
    y = np.tanh(x).sum(1)
    assert PUKANRegressor(n_estimators=1, random_state=0).fit(x[:1000], y[:1000]).score(x[1000:], y[1000:]) > 0.99


@pytest.mark.parametrize("columns", [3, 20], ids=["fit and then Adam", "Adam alone"])
def test_a_long_table_is_fitted_to_its_noise(columns):
    random = np.random.default_rng(0)
    x = random.uniform(-1, 1, (18000, columns))
    y = np.sin(3 * x[:, 0]) + x[:, 1] * x[:, 2] + 0.1 * random.normal(size=len(x))
    model = PUKANRegressor(n_estimators=1, random_state=0).fit(x[:17000], y[:17000])
    assert np.std(model.predict(x[17000:]) - y[17000:]) < 0.12
