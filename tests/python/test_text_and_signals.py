"""Strings, Fourier transforms and random draws beyond the cases of ONNX's suite."""

import numpy as np
import pytest
from onnx import TensorProto

from glow_onnxifi import InferenceSession, errors
from models import parse
from peer import BACKENDS, MICROSOFT, Draws, Weight, assert_gives, assert_matches_peer, one_node, run

DRAWS = 20_000


def strings(*texts):
    return np.array(texts, object)


def test_numbers_to_text_and_back():
    numbers = np.array([0.1, -314.15927, 1e-7, np.inf, -np.inf, np.nan], np.float32)
    texts = strings("0.1", "-314.15927", "0.0000001", "INF", "-INF", "NaN")
    assert_gives(*one_node("Cast", [numbers], to=TensorProto.STRING), [texts])
    assert_gives(*one_node("Cast", [texts], to=TensorProto.FLOAT), [numbers], tolerance=0)
    assert_gives(
        *one_node("Cast", [strings("9007199254740993", " 100.5", "1E3")], to=TensorProto.INT64),
        [np.array([2**53 + 1, 100, 1000])],
    )
    with pytest.raises(errors.Error, match='found "one"'):
        run(*one_node("Cast", [strings("one")], to=TensorProto.FLOAT))


@pytest.mark.parametrize("pattern", [r"\w+", r"\pL+", r"a|ab", r"[\d\s]*", r"(?i)É.", r"\bab\b"])
def test_patterns_mean_what_they_do_in_re2(pattern):
    assert_matches_peer(*one_node("RegexFullMatch", [strings("ab", "éa", "1 2", "", "٣", "ab\n")], pattern=pattern))


def test_a_broken_pattern_is_named():
    with pytest.raises(errors.Error, match="is not valid"):
        run(*one_node("RegexFullMatch", [strings("a")], pattern="a)(b"))


@pytest.mark.parametrize("how", [{"tokenexp": "[a-zA-Z0-9_]+"}, {"separators": [" ", r"\.", ","]}], ids=str)
def test_tokenizer(how):
    texts = strings("The cat, a dog.", "", "one")
    assert_matches_peer(*one_node("Tokenizer", [texts], 1, MICROSOFT, mark=0, mincharnum=2, pad_value="#", **how))


@pytest.mark.parametrize("mode", ["TF", "IDF", "TFIDF"])
def test_weighted_runs_of_words(mode):
    words = strings(["a", "b", "a", "b", "c"], ["c", "x", "a", "c", "c"])
    pool = {"pool_strings": ["a", "c", "a", "b", "c", "c"], "ngram_counts": [0, 2], "ngram_indexes": [2, 0, 3, 1]}
    lengths = {"min_gram_length": 1, "max_gram_length": 2, "max_skip_count": 2}
    assert_matches_peer(
        *one_node("TfIdfVectorizer", [words], mode=mode, weights=[0.5, 2.0, 3.0, 7.0], **pool, **lengths)
    )


@pytest.mark.parametrize("length", [5, 8, 13])
def test_transforms_of_other_lengths(length):
    x, size, axis = Draws().floats(2, 8, 3, 2), np.array(length), Weight(1)

    def parts(z):
        return np.stack([z.real, z.imag], -1).astype(np.float32)

    z = x[..., 0] + 1j * x[..., 1].astype(np.float64)
    assert_gives(*one_node("DFT", [x, size, axis]), [parts(np.fft.fft(z, length, 1))])
    assert_gives(*one_node("DFT", [x, size, axis], inverse=1), [parts(np.fft.ifft(z, length, 1))])
    assert_gives(*one_node("DFT", [x[..., :1], size, axis], onesided=1), [parts(np.fft.rfft(z.real, length, 1))])
    assert_gives(*one_node("DFT", [x, size, axis], onesided=1, inverse=1), [parts(np.fft.irfft(z, length, 1))[..., :1]])


def test_the_bin_of_a_quarter_turn_only_adds_and_subtracts():
    x = np.array([[0, 1, 0, 0], [1, 1e20, 3, 0], [np.inf, 1, 2, 3]], np.float32)[..., None]
    size, axis = Weight(np.array(4)), Weight(np.array(1))
    (bins,) = run(*one_node("DFT", [x, size, axis], onesided=1))
    np.testing.assert_array_equal(bins[:, 1], np.array([[0, -1], [-2, -1e20], [np.inf, 2]], np.float32))


def test_short_time_transform_of_any_length():
    inputs = [Draws().floats(2, 103, 1), Weight(5), Weight(np.hanning(20).astype(np.float32))]
    assert_matches_peer(*one_node("STFT", inputs, open_axes=(0, 1)), tolerance=1e-4)


PHASES = parse("""
    phases (float[2, 4, 1] signal) => (float[2, 1, 3, 2] bins, float[2, 1, 3] phase, float[2, 4, 1] other)
    <int64 zero = {0}, int64 one = {1}, int64 four = {4}> {
        bins = STFT(signal, four, , four)
        real = Gather<axis = 3>(bins, zero)
        imaginary = Gather<axis = 3>(bins, one)
        tangent = Div(imaginary, real)
        phase = Atan(tangent)
        ratio = Div(signal, signal)
        other = Atan(ratio)
    }
""")


@pytest.mark.parametrize("backend", BACKENDS)
def test_a_cancelled_bin_is_zero_and_has_the_phase_zero(backend):
    signal = np.float32([[1, 1, 1, 1], [2, 1, 0, 0]])
    bins, phase, other = run(PHASES, {"signal": signal[..., None]}, backend)
    expected = np.fft.rfft(signal)
    np.testing.assert_array_equal(bins[:, 0], np.stack([expected.real, expected.imag], -1))
    np.testing.assert_allclose(phase[:, 0], np.angle(expected), atol=1e-6)
    np.testing.assert_array_equal(np.isnan(other[..., 0]), signal == 0)


@pytest.mark.parametrize("backend", BACKENDS)
def test_draws_follow_their_distributions(backend):
    (normal,) = run(*one_node("RandomNormal", [], shape=[DRAWS], mean=2.0, scale=3.0, seed=1.0), backend)
    np.testing.assert_allclose(np.quantile(normal, [0.0228, 0.1587, 0.5, 0.8413]), [-4, -1, 2, 5], atol=0.2)
    assert abs(np.corrcoef(normal[::2], normal[1::2])[0, 1]) < 0.04
    (uniform,) = run(*one_node("RandomUniformLike", [np.zeros(DRAWS)], low=-1.0, high=3.0, seed=1.0), backend)
    np.testing.assert_allclose(np.quantile(uniform, [0, 0.25, 0.5, 1]), [-1, 0, 1, 3], atol=0.05)
    chances = np.array([0.0, 0.2, 0.8], np.float32)
    (coins,) = run(*one_node("Bernoulli", [np.tile(chances, (DRAWS, 1))], seed=1.0), backend)
    np.testing.assert_allclose(coins.mean(0), chances, atol=0.015)
    with np.errstate(divide="ignore"):
        (classes,) = run(*one_node("Multinomial", [np.log(chances[None]) + 5], sample_size=DRAWS, seed=1.0), backend)
    np.testing.assert_allclose(np.bincount(classes[0]) / DRAWS, chances, atol=0.015)


def test_each_run_draws_anew_and_a_seed_repeats_the_series():
    def series(**seed):
        session = InferenceSession(one_node("RandomUniform", [], shape=[5], **seed)[0].SerializeToString())
        return [session.run(None, {})[0].tolist() for _ in range(2)]

    first, second = series(seed=3.0)
    assert not set(first) & set(second)
    assert series(seed=3.0) == [first, second]
    assert series() != series()
