"""Default exports of scikit-learn, XGBoost and LightGBM against the library that trained them."""

import lightgbm
import numpy as np
import onnxmltools
import pytest
import skl2onnx
import threadpoolctl
import xgboost
from onnxmltools.convert.common.data_types import FloatTensorType
from skl2onnx.common import data_types
from sklearn import (
    base,
    compose,
    decomposition,
    ensemble,
    feature_extraction,
    feature_selection,
    impute,
    linear_model,
    naive_bayes,
    neighbors,
    neural_network,
    preprocessing,
    svm,
    tree,
)
from sklearn.feature_extraction import text
from sklearn.linear_model import LogisticRegression
from sklearn.pipeline import make_pipeline

import ulna
from tests.onnx import oracle
from ulna.compat import onnxruntime as compat

TRAINING_ROWS = 120
GENERATOR = np.random.default_rng(0)
NUMERIC_FEATURES = GENERATOR.standard_normal((160, 4), np.float32)
WORDS = np.array(["red", "green", "blue", "cat", "dog", "fish", "one", "two"], object)
CATEGORIES = WORDS[np.digitize(NUMERIC_FEATURES, [-0.5, 0, 0.5]) + np.array([0, 2, 3, 4])]
FEATURES = {
    "numbers": NUMERIC_FEATURES,
    "missing": np.where(GENERATOR.random(NUMERIC_FEATURES.shape) < 0.15, np.nan, NUMERIC_FEATURES),
    "categories": CATEGORIES,
    "texts": np.array([" ".join(row).title() + "!" for row in CATEGORIES], object),
}
SIGNAL = NUMERIC_FEATURES @ [1, -2, 0.5, 0] + 0.5 * GENERATOR.standard_normal(len(NUMERIC_FEATURES))
TARGETS = {
    "real": SIGNAL,
    "binary": (SIGNAL > 0).astype(np.int64),
    "multiclass": np.digitize(SIGNAL, [-1, 1]),
    "named": np.array(["low", "medium", "high"])[np.digitize(SIGNAL, [-1, 1])],
}
SMALL_FOREST = {"n_estimators": 5, "max_depth": 3, "random_state": 0}


PIPELINES = [
    ("numbers", "binary", [LogisticRegression()]),
    ("numbers", "named", [preprocessing.StandardScaler(), LogisticRegression()]),
    ("numbers", "real", [preprocessing.RobustScaler(), linear_model.Ridge()]),
    ("numbers", "real", [preprocessing.PolynomialFeatures(), linear_model.LinearRegression()]),
    ("numbers", "binary", [preprocessing.MinMaxScaler(), linear_model.RidgeClassifier()]),
    ("numbers", "multiclass", [linear_model.SGDClassifier("log_loss", alpha=0.1, random_state=0)]),
    ("numbers", "multiclass", [preprocessing.Normalizer(), LogisticRegression()]),
    ("numbers", "multiclass", [svm.LinearSVC()]),
    ("numbers", "binary", [svm.SVC(probability=True, random_state=0)]),
    ("numbers", "named", [svm.SVC(kernel="poly", probability=True, random_state=0)]),
    ("numbers", "multiclass", [svm.NuSVC(kernel="sigmoid")]),
    ("numbers", "real", [preprocessing.MaxAbsScaler(), svm.SVR()]),
    ("numbers", "real", [svm.OneClassSVM(nu=0.3)]),
    ("numbers", "named", [tree.DecisionTreeClassifier(random_state=0)]),
    ("numbers", "real", [decomposition.PCA(3), tree.DecisionTreeRegressor(max_depth=4)]),
    ("numbers", "binary", [ensemble.RandomForestClassifier(10, random_state=0)]),
    ("numbers", "multiclass", [ensemble.ExtraTreesClassifier(**SMALL_FOREST)]),
    ("missing", "real", [impute.SimpleImputer(), ensemble.RandomForestRegressor(**SMALL_FOREST)]),
    ("numbers", "binary", [ensemble.GradientBoostingClassifier(**SMALL_FOREST)]),
    ("numbers", "named", [ensemble.GradientBoostingClassifier(**SMALL_FOREST)]),
    ("numbers", "real", [ensemble.GradientBoostingRegressor(**SMALL_FOREST)]),
    ("missing", "binary", [ensemble.HistGradientBoostingClassifier(max_iter=5)]),
    ("numbers", "multiclass", [ensemble.AdaBoostClassifier(n_estimators=3, random_state=0)]),
    ("numbers", "real", [ensemble.IsolationForest(n_estimators=2, random_state=0)]),
    ("numbers", "named", [feature_selection.SelectKBest(k=2), naive_bayes.GaussianNB()]),
    ("numbers", "binary", [preprocessing.Binarizer(), naive_bayes.BernoulliNB()]),
    ("numbers", "multiclass", [neighbors.KNeighborsClassifier(3)]),
    ("numbers", "named", [neural_network.MLPClassifier((8,), max_iter=20, random_state=0)]),
    (
        "numbers",
        "binary",
        [
            compose.make_column_transformer(
                (preprocessing.StandardScaler(), [0, 3]),
                (preprocessing.KBinsDiscretizer(3, encode="onehot-dense"), [1]),
            ),
            LogisticRegression(),
        ],
    ),
    ("categories", "binary", [preprocessing.OneHotEncoder(), LogisticRegression()]),
    ("categories", "real", [preprocessing.OrdinalEncoder(), tree.DecisionTreeRegressor()]),
    ("texts", "named", [text.TfidfVectorizer(ngram_range=(1, 2)), LogisticRegression()]),
    ("texts", "binary", [text.CountVectorizer(), naive_bayes.MultinomialNB()]),
]

pytestmark = pytest.mark.filterwarnings("ignore:::sklearn")


@pytest.fixture(autouse=True, scope="module")
def limit_training_threads():
    """OpenMP's threads spin, which is very slow on a busy machine."""
    with threadpoolctl.threadpool_limits(1):
        yield


def format_test_id(value):
    if isinstance(value, list):
        return "+".join(type(step).__name__ for step in value)
    return value if isinstance(value, str) else type(value).__name__


def assert_matches_estimator(model, estimator, features):
    """Compare the predictions, and the probabilities if `estimator` has any."""
    outputs = list(model.run({model.inputs[0].name: features}).values())
    expected = estimator.predict(features)
    if base.is_regressor(estimator):
        np.testing.assert_allclose(outputs[0].ravel(), expected, 1e-4, 1e-5)
    else:
        assert outputs[0].ravel().tolist() == expected.tolist()
    if hasattr(estimator, "predict_proba"):
        probabilities = outputs[1]
        if isinstance(probabilities, list):
            labels = estimator.classes_.tolist()
            probabilities = [[row[label] for label in labels] for row in probabilities]
        np.testing.assert_allclose(probabilities, estimator.predict_proba(features), 1e-4, 1e-5)


def train_and_export(feature_name, target_name, steps):
    features = FEATURES[feature_name]
    pipeline = base.clone(make_pipeline(*steps) if len(steps) > 1 else steps[0])
    pipeline.fit(features[:TRAINING_ROWS], TARGETS[target_name][:TRAINING_ROWS])
    is_text = features.dtype.hasobject
    tensor_type = data_types.StringTensorType if is_text else data_types.FloatTensorType
    input_types = [("x", tensor_type([None, *features.shape[1:]]))]
    # skl2onnx refuses to export an isolation forest at its default opset.
    opsets = {"": 21, "ai.onnx.ml": 3} if isinstance(pipeline, ensemble.IsolationForest) else None
    exported = skl2onnx.convert_sklearn(pipeline, initial_types=input_types, target_opset=opsets)
    return pipeline, exported.SerializeToString()


@pytest.mark.parametrize(("feature_name", "target_name", "steps"), PIPELINES, ids=format_test_id)
def test_scikit_learn_export_matches_the_pipeline(feature_name, target_name, steps):
    pipeline, content = train_and_export(feature_name, target_name, steps)
    features = FEATURES[feature_name][TRAINING_ROWS:]
    assert_matches_estimator(ulna.load(content, threads=1), pipeline, features)


@pytest.mark.parametrize(
    ("target_name", "estimator"),
    [
        ("real", xgboost.XGBRegressor(n_jobs=1, **SMALL_FOREST)),
        ("binary", xgboost.XGBClassifier(n_jobs=1, **SMALL_FOREST)),
        ("multiclass", xgboost.XGBClassifier(n_jobs=1, **SMALL_FOREST)),
        ("real", lightgbm.LGBMRegressor(n_jobs=1, verbose=-1, **SMALL_FOREST)),
        ("binary", lightgbm.LGBMClassifier(n_jobs=1, verbose=-1, **SMALL_FOREST)),
        ("named", lightgbm.LGBMClassifier(n_jobs=1, verbose=-1, **SMALL_FOREST)),
    ],
    ids=format_test_id,
)
def test_boosting_export_matches_the_estimator(target_name, estimator):
    features = FEATURES["missing"]
    estimator.fit(features[:TRAINING_ROWS], TARGETS[target_name][:TRAINING_ROWS])
    is_xgboost = isinstance(estimator, xgboost.XGBModel)
    convert = onnxmltools.convert_xgboost if is_xgboost else onnxmltools.convert_lightgbm
    exported = convert(estimator, initial_types=[("x", FloatTensorType([None, 4]))])
    model = ulna.load(exported.SerializeToString(), threads=1)
    assert_matches_estimator(model, estimator, features[TRAINING_ROWS:])
    assert [step.backend for step in model.steps if step.kernel == "trees"] == ["cpu"]


def test_dict_vectorizer_export_matches_the_pipeline():
    rows = [
        dict(zip(words, map(float, row), strict=True))
        for words, row in zip(CATEGORIES, NUMERIC_FEATURES, strict=True)
    ]
    pipeline = make_pipeline(feature_extraction.DictVectorizer(), linear_model.Ridge())
    pipeline.fit(rows, SIGNAL)
    map_type = data_types.DictionaryType(
        data_types.StringTensorType([1]), data_types.FloatTensorType([])
    )
    exported = skl2onnx.convert_sklearn(pipeline, initial_types=[("x", map_type)])
    (actual,) = ulna.load(exported.SerializeToString()).run({"x": rows[0]}).values()
    np.testing.assert_allclose(actual[0], pipeline.predict(rows[:1]), 1e-5)


def test_classifier_has_the_signature_and_results_of_onnxruntime():
    _, content = train_and_export("numbers", "named", [tree.DecisionTreeClassifier()])
    descriptions = []
    for session in compat.InferenceSession(content), oracle.create_session(content):
        signature = [(output.name, output.type, output.shape) for output in session.get_outputs()]
        descriptions.append(repr((signature, session.run(None, {"x": NUMERIC_FEATURES[:5]}))))
    assert descriptions[0] == descriptions[1]


def test_text_classifier_loads_from_the_disk_cache(tmp_path, monkeypatch):
    steps = [text.TfidfVectorizer(), ensemble.RandomForestClassifier(**SMALL_FOREST)]
    pipeline, content = train_and_export("texts", "named", steps)
    path = tmp_path / "model.onnx"
    path.write_bytes(content)
    ulna.load(path)
    monkeypatch.delattr("ulna.formats.onnx.readers.ml.trees.apply_forest")  # A second import fails.
    assert_matches_estimator(ulna.load(path), pipeline, FEATURES["texts"])
