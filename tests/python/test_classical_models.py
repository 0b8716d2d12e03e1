"""The domain ai.onnx.ml against ONNX Runtime, with nodes written as the converters write them."""

import statistics

import numpy as np
import pytest
from onnx import helper

from glow_onnxifi import InferenceSession, errors
from peer import ML, Draws, assert_gives, assert_matches_peer, one_node, run

FEATURES = 6
MODES = ["BRANCH_LEQ", "BRANCH_LT", "BRANCH_GTE", "BRANCH_GT", "BRANCH_EQ", "BRANCH_NEQ"]
# Few enough that features often equal thresholds.
LEVELS = [-np.inf, -1.0, -0.0, 0.0, 0.1, 2.0, np.inf]


def check(op, inputs, outputs=1, tolerance=2e-5, **attributes):
    assert_matches_peer(*one_node(op, inputs, outputs, ML, open_axes=(0,), **attributes), tolerance)


def rows(count, dtype=np.float32):
    return np.random.default_rng(count).choice([*LEVELS, np.nan, 0.5], (count, FEATURES)).astype(dtype)


def forest(stem, targets, trees=11, low=-1.0):
    """The attributes of random, unbalanced trees, of which the first is only a leaf."""
    generator, nodes, votes = np.random.default_rng(trees), [], []

    def grow(tree, own, depth):
        number = len(own)
        own.append([tree, number, 0, "LEAF", 0.0, 0, 0, 0])
        if depth == 0 or (number and generator.random() < 0.2):
            votes.extend((tree, number, target, generator.uniform(low, 1) / trees * 1.5) for target in targets)
        else:
            test = [int(generator.integers(FEATURES)), str(generator.choice(MODES)), float(generator.choice(LEVELS))]
            own[number][2:] = [
                *test,
                grow(tree, own, depth - 1),
                grow(tree, own, depth - 1),
                int(generator.integers(2)),
            ]
        return number

    for tree in range(trees):
        grow(tree, own := [], 6 if tree else 0)
        nodes += own
    names = [
        "treeids",
        "nodeids",
        "featureids",
        "modes",
        "values",
        "truenodeids",
        "falsenodeids",
        "missing_value_tracks_true",
    ]
    attributes = dict(zip([f"nodes_{name}" for name in names], zip(*nodes, strict=True), strict=True))
    return attributes | dict(
        zip(
            [f"{stem}_{name}" for name in ("treeids", "nodeids", "ids", "weights")],
            zip(*votes, strict=True),
            strict=True,
        )
    )


@pytest.mark.parametrize("aggregate", ["SUM", "AVERAGE", "MIN", "MAX"])
@pytest.mark.parametrize("count", [1, 333, 2100])
def test_tree_regressors(aggregate, count):
    check(
        "TreeEnsembleRegressor",
        [rows(count)],
        n_targets=3,
        aggregate_function=aggregate,
        base_values=[1.0, 0.0, 3.0],
        **forest("target", [0, 2]),
    )


def test_trees_of_no_rows():
    model, feed = one_node("TreeEnsembleRegressor", [rows(0)], 1, ML, n_targets=1, **forest("target", [0]))
    assert_gives(model, feed, [np.zeros((0, 1), np.float32)])


@pytest.mark.parametrize("transform", ["NONE", "SOFTMAX", "LOGISTIC", "SOFTMAX_ZERO"])
@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_tree_classifiers(transform, dtype):
    check(
        "TreeEnsembleClassifier",
        [rows(70, dtype)],
        2,
        classlabels_strings=["a", "b", "c"],
        post_transform=transform,
        **forest("class", range(3)),
    )


@pytest.mark.parametrize(
    ("low", "attributes"),
    [(-0.0, {}), (-1.0, {"post_transform": "LOGISTIC"}), (-1.0, {"post_transform": "LOGISTIC", "base_values": [0.1]})],
)
def test_trees_with_one_score_for_two_classes(low, attributes):
    trees = forest("class", [0], low=low)
    trees["class_weights"] = [weight * 0.7 for weight in trees["class_weights"]]
    check("TreeEnsembleClassifier", [rows(70)], 2, classlabels_int64s=[3, 8], **attributes, **trees)


@pytest.mark.parametrize(
    ("name", "value", "complaint"),
    [
        ("nodes_truenodeids", 0, "cycle"),
        ("nodes_falsenodeids", 999, "no node 999"),
        ("nodes_featureids", FEATURES, "number of features"),
        ("target_ids", 1, "target below 1"),
    ],
)
def test_broken_trees_are_refused(name, value, complaint):
    trees = forest("target", [0])
    trees[name] = [value] * len(trees[name])
    with pytest.raises(errors.Error, match=complaint):
        run(*one_node("TreeEnsembleRegressor", [rows(1)], 1, ML, n_targets=1, **trees))


@pytest.mark.parametrize(
    ("labels", "kind"),
    [({"classlabels_int64s": [3, 5, 8]}, "int64"), ({"classlabels_strings": ["a", "b", "é"]}, "string")],
)
def test_probabilities_arrive_as_dictionaries(labels, kind):
    model, feed = one_node("ZipMap", [Draws().floats(4, 3)], 1, ML, **labels)
    model.graph.node.append(helper.make_node("Identity", ["out0"], ["renamed"]))
    model.graph.output[0].name = "renamed"
    keys = next(iter(labels.values()))
    assert_gives(model, feed, [[dict(zip(keys, row, strict=True)) for row in feed["in0"].tolist()]], tolerance=0)
    assert InferenceSession(model.SerializeToString()).get_outputs()[0].type == f"seq(map({kind},tensor(float)))"


def test_linear_models():
    draws = Draws()
    x, weights = draws.floats(9, 4), {"coefficients": draws.floats(12), "intercepts": draws.floats(3)}
    check("LinearRegressor", [x], targets=3, **weights)
    check("LinearClassifier", [x], 2, classlabels_ints=[4, 5, 6], post_transform="SOFTMAX", multi_class=1, **weights)


def test_probit_is_the_normal_quantile():
    chances = np.array([[0.001], [0.3], [0.5], [0.97]], np.float32)
    model, feed = one_node("LinearRegressor", [chances], 1, ML, coefficients=[1.0], post_transform="PROBIT")
    assert_gives(
        model, feed, [np.array([[statistics.NormalDist().inv_cdf(float(p))] for p in chances[:, 0]], np.float32)]
    )


@pytest.mark.parametrize("kernel", ["LINEAR", "POLY", "RBF", "SIGMOID"])
@pytest.mark.parametrize("counts", [[3, 4], [2, 3, 1, 2]])
@pytest.mark.parametrize("has_probabilities", [False, True])
def test_support_vector_classifiers(kernel, counts, has_probabilities):
    draws, pairs = Draws(), len(counts) * (len(counts) - 1) // 2
    attributes = {
        "support_vectors": draws.floats(sum(counts) * 4),
        "coefficients": draws.floats(sum(counts) * (len(counts) - 1)),
        "rho": draws.floats(pairs),
    }
    attributes |= (
        {"prob_a": -abs(draws.floats(pairs, scale=0.3)), "prob_b": draws.floats(pairs)} if has_probabilities else {}
    )
    labels = list(range(5, 5 + len(counts)))
    check(
        "SVMClassifier",
        [draws.floats(20, 4)],
        2,
        1e-4,
        kernel_type=kernel,
        kernel_params=[0.3, 0.5, 3.0],
        vectors_per_class=counts,
        classlabels_ints=labels,
        **attributes,
    )


@pytest.mark.parametrize("one_class", [0, 1])
def test_support_vector_regressors_far_from_the_origin(one_class):
    draws = Draws()
    attributes = {
        "support_vectors": draws.floats(20) + 1000,
        "coefficients": draws.floats(5),
        "rho": [0.01],
        "n_supports": 5,
    }
    check(
        "SVMRegressor",
        [draws.floats(9, 4) + 1000],
        kernel_type="RBF",
        kernel_params=[0.3, 0.0, 3.0],
        one_class=one_class,
        **attributes,
    )


def test_numeric_features():
    x = Draws().floats(5, 3)
    x[1] = 0
    check("Scaler", [x], offset=[1.0, 2.0, 3.0], scale=[0.5, 2.0, 3.0])
    check("FeatureVectorizer", [x, x], inputdimensions=[2, 4])
    check("Imputer", [np.where(x > 0, x, np.nan)], imputed_value_floats=[1.0, 2.0, 3.0], replaced_value_float=np.nan)
    check("Imputer", [x.astype(np.int64)], imputed_value_int64s=[7], replaced_value_int64=0)
    for norm in ("MAX", "L1", "L2"):
        check("Normalizer", [x], norm=norm)


def test_categories():
    words, numbers = np.array([["b", "x"], ["a", "b"]], object), np.array([[7, 1], [5, 7]])
    check("OneHotEncoder", [words], cats_strings=["a", "b"])
    check("OneHotEncoder", [numbers.astype(np.float32)], cats_int64s=[5, 7])
    check(
        "LabelEncoder",
        [np.array([np.nan, -0.0, 3], np.float32)],
        keys_floats=[0.0, np.nan],
        values_strings=["zero", "none"],
        ml_opset=4,
    )
    for x in (words, numbers):
        check("CategoryMapper", [x], cats_strings=["a", "b"], cats_int64s=[5, 7], default_int64=-3, default_string="?")
    with pytest.raises(errors.Error, match="known categories"):
        run(*one_node("OneHotEncoder", [words], 1, ML, cats_strings=["a", "b"], zeros=0))
