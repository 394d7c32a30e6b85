"""The routes of the Overview and Layer views, against NumPy on the arrays that were logged."""

import gzip
import json
import struct

import numpy as np
import pytest
from numpy.testing import assert_allclose

import tb_layerlens as ll
from tb_layerlens.records import header
from tests.views.digits_runs import LAYERS, train

STEPS = 24
EXPECTED = {
    ("activation", "std"): np.std,
    ("weight", "mean"): np.mean,
    ("activation_gradient", "abs_max"): lambda array: abs(array).max(),
    ("weight_gradient", "gradient_norm"): np.linalg.norm,
    ("activation", "zeros"): lambda array: (array == 0).mean(),
    ("update", "non_finite"): lambda array: 0,
}


@pytest.fixture(scope="module")
def logs(tmp_path_factory):
    root = tmp_path_factory.mktemp("logs")
    train(root / "nan", STEPS, nan_at=13)
    return root, train(root / "healthy", STEPS)


@pytest.fixture
def client(logs, plugin_client):
    return plugin_client(logs[0])


@pytest.mark.parametrize(("kind", "metric"), EXPECTED)
def test_heatmap_holds_the_metric_of_every_tensor(client, logs, kind, metric):
    answer = client.get("heatmap", run="healthy", kind=kind, metric=metric)
    names = answer["head"]["names"]
    assert list(dict.fromkeys(answer["head"]["layers"])) == list(LAYERS)
    compute = EXPECTED[kind, metric]
    expected = [[compute(logs[1][name, kind, step]) for name in names] for step in range(STEPS)]
    assert_allclose(answer["arrays"]["low"], expected, rtol=1e-6, atol=1e-16)


def test_update_ratio_is_undefined_for_a_weight_of_zeros(client, logs):
    answer = client.get("heatmap", run="healthy", kind="update", metric="update_ratio", last=0)
    ratios = dict(zip(answer["head"]["names"], answer["arrays"]["low"][0], strict=True))
    update, weight = (logs[1]["head/kernel", kind, 0] for kind in ("update", "weight"))
    assert ratios["head/kernel"] == pytest.approx(np.linalg.norm(update) / np.linalg.norm(weight))
    assert ratios["encoder/dense/bias"] == "NaN"
    assert set(answer["arrays"]["marks"][0]) == {1}


def test_training_curve_is_the_loss_and_marks_its_nan(client, logs):
    arrays = client.get("training", run="nan")["arrays"]
    assert_allclose(arrays["low"][:13], [[logs[1]["", "loss", s]] for s in range(13)], rtol=1e-6)
    assert arrays["marks"] == [[1]] * 13 + [[3]] * (STEPS - 13)


def test_histograms_count_the_logged_values(client, logs):
    answer = client.get("histograms", run="healthy", name="head/kernel", kind="weight", first=7)
    at = {name: array[0] for name, array in answer["arrays"].items()}
    values, bins = logs[1]["head/kernel", "weight", 7], int(at["bins"])
    edges = [values.min(), *(at["first_cut"] + at["bin_width"] * np.arange(bins - 1)), values.max()]
    assert at["counts"][:bins] == np.histogram(values, edges)[0].tolist()
    octaves = 2.0 ** (at["first_octave"] + np.arange(len(at["octave_counts"]) + 1))
    assert at["octave_counts"] == np.histogram(abs(values), octaves)[0].tolist()


def test_units_tell_which_are_silent(client, logs):
    arrays = client.get("units", run="healthy", name=LAYERS[1])["arrays"]
    silent = np.array([~logs[1][LAYERS[1], "activation", s].any(axis=0) for s in range(STEPS)])
    assert silent.any()
    assert (np.array(arrays["active"]) == 0).tolist() == silent.tolist()
    assert arrays["dead_units"] == silent.sum(axis=1).tolist()
    assert not any(arrays["saturated_units"])


def test_a_layer_lists_what_it_lacks_and_why(client):
    layer = client.get("layer", run="healthy", layer="head")
    assert layer["definition"]["config"]["units"] == 10
    lacking = [(t["name"], t["kind"]) for t in layer["tensors"] if "frozen" in (t["absence"] or "")]
    assert lacking == [("head/bias", "weight_gradient"), ("head/bias", "update")]
    assert client.get("layer", run="healthy", layer="head/kernel") == layer


HEATMAP = {"run": "healthy", "kind": "weight", "metric": "std"}


@pytest.mark.parametrize(
    ("route", "params", "status", "cause"),
    [
        ("run", {}, 400, "'run' is missing"),
        ("run", {"run": "../healthy"}, 404, "Runs: healthy, nan"),
        ("run", {"run": "healthy", "attempt": 5}, 404, "no attempt 5"),
        ("run", {"run": "healthy", "format": "xml"}, 400, "Unknown format 'xml'"),
        ("layer", {"run": "healthy", "layer": "tail"}, 404, "no layer 'tail'"),
        ("heatmap", HEATMAP | {"kind": "bias"}, 400, "Unknown kind 'bias'"),
        ("heatmap", HEATMAP | {"metric": "update_ratio"}, 400, "Use one of: std"),
        ("heatmap", HEATMAP | {"columns": 0}, 400, "'columns' must be between 1 and 4096"),
        ("heatmap", HEATMAP | {"first": "1.5"}, 400, "whole number"),
        ("heatmap", HEATMAP | {"first": 9, "last": 3}, 400, "'last' must be between 9"),
        ("heatmap", HEATMAP | {"rows": 200_000}, 400, "over the limit"),
        ("heatmap", HEATMAP | {"compare": "gone"}, 404, "no run 'gone'"),
        ("histograms", {"run": "healthy", "name": "head/bias", "kind": "update"}, 404, "frozen"),
        ("batch", {"get": "batch?get=runs"}, 400, "Unknown route 'batch'"),
        ("batch", {"get": ["units?"] * 33}, 400, "at most 32"),
        ("units", {"run": "healthy", "name": "x" * 40_000}, 414, "limit of 32768 bytes"),
    ],
)
def test_a_bad_request_names_its_cause(client, route, params, status, cause):
    response = client.request(route, params)
    assert (response.status_code, response.mimetype) == (status, "application/json")
    assert cause in response.json["error"]


def test_a_batch_answers_each_request_by_itself(client):
    asked = ["units?run=healthy&name=head", "units?run=healthy&name=tail"]
    found, missing = client.get("batch", get=asked)
    assert found == {"answer": client.get("units", run="healthy", name="head")}
    assert "'tail'" in missing["error"]


def test_the_plugin_only_reads(client):
    assert client.request("runs", {}, method="POST").status_code == 405


@pytest.mark.parametrize("route", ["heatmap", "training", "statistics", "histograms", "units"])
def test_steps_beyond_the_run_give_no_columns(client, route):
    answer = client.get(route, **HEATMAP | {"kind": "activation"}, name="head", first=999)
    assert all(array == [] for array in answer["arrays"].values())


def test_arrays_travel_as_binary_and_are_compressed_for_other_machines(client):
    plain = client.request("heatmap", HEATMAP)
    (size,) = struct.unpack_from("<I", plain.data)
    places = {tuple(path): rest for path, *rest in json.loads(plain.data[4 : 4 + size])["arrays"]}
    dtype, offset, length = places["arrays", "low"]
    values = np.frombuffer(plain.data, dtype, length, 4 + size + offset)
    assert values.tolist() == np.ravel(client.get("heatmap", **HEATMAP)["arrays"]["low"]).tolist()
    forwarded = {"Accept-Encoding": "gzip", "X-Forwarded-For": "proxy"}
    assert gzip.decompress(client.request("heatmap", HEATMAP, headers=forwarded).data) == plain.data


def test_a_run_of_a_newer_format_leaves_the_others_readable(tmp_path, plugin_client, monkeypatch):
    for name, version in (("newer", 99), ("plain", 1)):
        monkeypatch.setattr(header, "VERSION", version)
        with ll.Writer(tmp_path / name) as writer:
            writer.add("dense", "activation", [1.0], step=0)
    client = plugin_client(tmp_path)
    refusal = client.request("run", {"run": "newer"})
    assert refusal.status_code == 422
    assert "Upgrade" in refusal.json["error"]
    assert client.plugin.is_active()
    assert client.get("run", run="plain")["steps"]["arrays"]["first"] == [0]
