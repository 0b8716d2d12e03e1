"""The benchmark's own arithmetic: it must not reward a wrong answer."""

from xml.etree import ElementTree

import numpy as np
import pytest

from benches import cases, chart, report
from benches.comparison import Comparison
from benches.reference import relative_error
from benches.turn import Measurement


def comparison(case, our_error):
    result = Comparison(cases.CASES[case], threads=2)
    for engine, times in {"glow": (5, 4), "onnxruntime": (12, 13), "openvino": (10, 11)}.items():
        for time, error in zip(times, (our_error if engine == "glow" else 0, 0), strict=True):
            result.add(engine, Measurement(median_ms=time, load_ms=1, peak_mib=1, error=error))
    return result


def test_the_error_is_relative_to_the_largest_value():
    assert relative_error(np.float32([0.5, -4]), np.float32([0, -4])) == 0.125
    assert relative_error(np.float32([np.nan, -4]), np.float32([0, -4])) == np.inf
    with pytest.raises(ValueError, match="expected"):
        relative_error(np.float32([[1]]), np.float32([1]))


def test_the_ratio_sets_the_best_rounds_against_the_faster_peer():
    assert comparison("resnet18", our_error=1e-5).ratio() == 2.5


def test_one_wrong_round_forfeits_the_ratio():
    results = [comparison("resnet18", 2e-4), comparison("resnet50", 0), comparison("vit", 0)]
    assert results[0].ratio() is None
    text = report.markdown(results, ["glow", "onnxruntime"])
    assert "glow-onnxifi is off by 2.0e-04 on ResNet-18" in text
    assert "Geometric mean of 2 of 3" in text
    labels = [element.text for element in ElementTree.fromstring(chart.svg(results))]
    assert labels.count("2.50") == len(results) - 1
    assert labels.count("0.83") == len(results)


def test_cases_are_selected_by_suite_name_or_pattern():
    assert [case.name for case in cases.select(["minilm-1*", "mlp", "minilm-16"])] == ["minilm-16", "minilm-128", "mlp"]
    assert cases.select(["headline"]) == cases.HEADLINE
    with pytest.raises(ValueError, match="resnet19"):
        cases.select(["resnet19"])
