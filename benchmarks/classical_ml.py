"""Time tree ensembles and support vector machines against ONNX Runtime, on one thread.

The models are trained here on synthetic data, with their libraries' default settings unless the
name says otherwise, and are exported with the converters' defaults, which include `ZipMap`.
"""

import argparse
import itertools
import statistics
import time
from collections.abc import Callable

import lightgbm
import numpy as np
import onnxmltools
import onnxruntime
import skl2onnx
import xgboost
from onnxmltools.convert.common.data_types import FloatTensorType
from sklearn import base, datasets, ensemble, svm, tree

import ulna

FEATURE_COUNT = 30
TRAINING_ROW_COUNT = 2000
ROW_COUNTS = (1, 10_000)
ROUND_COUNT = 5
SECONDS_PER_ROUND = 0.05
ESTIMATORS = {
    "decision tree, 2 classes": (tree.DecisionTreeClassifier(), 2),
    "random forest, 2 classes": (ensemble.RandomForestClassifier(), 2),
    "random forest, 5 classes": (ensemble.RandomForestClassifier(), 5),
    "random forest of 30, regression": (ensemble.RandomForestRegressor(30), 5),
    "gradient boosting, 2 classes": (ensemble.GradientBoostingClassifier(), 2),
    "XGBoost, 2 classes": (xgboost.XGBClassifier(n_jobs=1), 2),
    "XGBoost, regression": (xgboost.XGBRegressor(n_jobs=1), 5),
    "LightGBM, 5 classes": (lightgbm.LGBMClassifier(n_jobs=1, verbose=-1), 5),
    "SVC, 2 classes": (svm.SVC(), 2),
    "SVC with probabilities, 5 classes": (svm.SVC(probability=True), 5),
    "SVC with a polynomial kernel": (svm.SVC(kernel="poly"), 2),
    "SVR": (svm.SVR(), 5),
}


def export_estimator(estimator: base.BaseEstimator, features: np.ndarray) -> bytes:
    input_types = [("X", FloatTensorType([None, FEATURE_COUNT]))]
    if isinstance(estimator, xgboost.XGBModel):
        return onnxmltools.convert_xgboost(estimator, initial_types=input_types).SerializeToString()
    if isinstance(estimator, lightgbm.LGBMModel):
        model = onnxmltools.convert_lightgbm(estimator, initial_types=input_types)
        return model.SerializeToString()
    return skl2onnx.to_onnx(estimator, features[:1]).SerializeToString()


def time_round(run: Callable[[dict], object], feeds: list[dict]) -> float:
    """Return the mean seconds per call, rotating through `feeds`."""
    start = time.perf_counter()
    for call_count, feed in enumerate(itertools.cycle(feeds), 1):
        run(feed)
        if (elapsed := time.perf_counter() - start) > SECONDS_PER_ROUND:
            return elapsed / call_count
    raise ValueError("feeds is empty")


def compare_engines(content: bytes, features: np.ndarray, row_count: int) -> tuple[float, float]:
    """Return the median seconds per call of Ulna and of ONNX Runtime."""
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = 1
    options.log_severity_level = 3
    session = onnxruntime.InferenceSession(content, options)
    model = ulna.load(content, threads=1)
    feeds = [{"X": features[start : start + row_count]} for start in range(500)]
    actual, *_ = model.run(feeds[0]).values()
    np.testing.assert_allclose(actual, session.run(None, feeds[0])[0], rtol=1e-4, atol=1e-4)
    engines = model.run, lambda feed: session.run(None, feed)
    rounds = [[time_round(run, feeds) for run in engines] for _ in range(ROUND_COUNT)]
    ulna_seconds, peer_seconds = np.median(rounds, axis=0)
    return ulna_seconds, peer_seconds


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", default="", help="a substring of the models' names")
    arguments = parser.parse_args()
    ratios = {row_count: [] for row_count in ROW_COUNTS}
    for name, (estimator, class_count) in ESTIMATORS.items():
        if arguments.only not in name:
            continue
        features, labels = datasets.make_classification(
            13_000, FEATURE_COUNT, n_informative=15, n_classes=class_count, random_state=0
        )
        features = features.astype(np.float32)
        estimator.fit(features[:TRAINING_ROW_COUNT], labels[:TRAINING_ROW_COUNT])
        content = export_estimator(estimator, features)
        line = f"{name:34}"
        for row_count in ROW_COUNTS:
            seconds = compare_engines(content, features[TRAINING_ROW_COUNT:], row_count)
            ratios[row_count].append(seconds[1] / seconds[0])
            line += f" | {seconds[0] * 1e6:8.1f} us {seconds[1] * 1e6:9.1f} us"
            line += f" {ratios[row_count][-1]:5.2f}"
        print(line)
    for row_count, values in ratios.items():
        mean = statistics.geometric_mean(values)
        print(f"{row_count} rows: geometric mean {mean:.2f}, lowest {min(values):.2f}")


if __name__ == "__main__":
    main()
