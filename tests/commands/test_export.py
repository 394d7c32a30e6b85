import csv
import io

import numpy as np
import pytest

import tb_layerlens as ll
from tb_layerlens.cli import main
from tb_layerlens.commands import export as command
from tb_layerlens.records.curves import pack_curves
from tb_layerlens.records.step import StepRecord
from tests.reading.forging import log_records, write_newer_format
from tests.sample_runs import TENSORS, values, write_run


@pytest.fixture
def export(capsys):
    def call(*arguments, status=0):
        assert main(["export", *map(str, arguments)]) == status
        out, call.errors = capsys.readouterr()
        return list(csv.DictReader(io.StringIO(out)))

    return call


def test_every_run_step_and_tensor_has_an_exact_row(tmp_path, export, monkeypatch):
    monkeypatch.setattr(command, "_CELLS_AT_ONCE", 9)
    seeds = {"a": 0, "deep/b": 1}
    for name, seed in seeds.items():
        write_run(tmp_path / name, range(5), seed)
    rows = export(tmp_path)
    expected = [(run, str(step), *key) for run in seeds for step in range(5) for key in TENSORS]
    assert sorted((r["run"], r["step"], r["name"], r["kind"]) for r in rows) == sorted(expected)
    for row in rows:
        array = values(row["name"], row["kind"], int(row["step"]), seeds[row["run"]]).astype(float)
        assert (row["count"], row["nan"], row["flags"]) == (str(array.size), "0", "")
        assert (float(row["min"]), float(row["max"])) == (array.min(), array.max())
        found = [float(row[column]) for column in ("mean", "std", "norm")]
        assert found == pytest.approx([array.mean(), array.std(), np.linalg.norm(array)], rel=1e-11)


def test_non_finite_values_flags_and_gaps(tmp_path, export):
    with ll.Writer(tmp_path) as writer:
        writer.add("broken", "weight", [np.nan, np.inf], 0)
        writer.add("large", "weight", np.arange(70_000), 1, snapshot=False)
    broken, large = export(tmp_path)
    assert (broken["nan"], broken["inf"], broken["mean"]) == ("1", "1", "nan")
    assert (large["step"], large["zero"], large["flags"]) == ("1", "1", "sampled")


def test_choices_and_a_file(tmp_path, export):
    write_run(tmp_path, range(3))
    write_run(tmp_path, range(1))
    output = tmp_path / "out.csv"
    choices = ["--kind=activation", "--kind=weight", "--layers=^block", "--attempt=0"]
    assert export(tmp_path, "-o", output, *choices) == []
    rows = list(csv.DictReader(output.read_text().splitlines()))
    assert [row["name"] for row in rows] == ["block/conv", "block/conv/kernel"] * 3


def test_metrics(tmp_path, export):
    log_records(tmp_path, [StepRecord(s, metrics={"loss": 1 / (s + 1), "=x": 2}) for s in (0, 3)])
    rows = [tuple(row.values())[1:] for row in export(tmp_path, "--metrics")]
    assert rows[2:] == [("3", "loss", "0.25"), ("3", "'=x", "2.0")]


def test_metrics_include_validation_and_the_steps_between_logged_ones(tmp_path, export):
    curves = pack_curves({"loss": ([0, 1], [2.0, 1.5]), "val_loss": ([1], [1.75])})
    log_records(tmp_path, [StepRecord(0, metrics={"loss": 2}, documents=[curves])])
    rows = [",".join(row.values()).partition(",")[2] for row in export(tmp_path, "--metrics")]
    assert rows == ["0,loss,2.0", "1,loss,1.5", "1,val_loss,1.75"]


def test_names_stay_text(tmp_path, export):
    names = {
        "=1+1": "'=1+1",
        "@SUM(A1)": "'@SUM(A1)",
        " -2": "' -2",
        "a;=1+1": "a;'=1+1",
        "\t=1": "\\t=1",
        'a,"b"\nc': 'a,"b"\\nc',
        "\x1b[31m": "\\x1b[31m",
        "слой-1/層": "слой-1/層",
    }
    with ll.Writer(tmp_path / "+run") as writer:
        for name in names:
            writer.add(name, "weight", [-1.0], 0)
    rows = export(tmp_path)
    assert [row["name"] for row in rows] == list(names.values())
    assert {(row["run"], row["mean"]) for row in rows} == {("'+run", "-1.0")}


def test_one_bad_run_is_named_and_the_others_are_written(tmp_path, export):
    write_newer_format(tmp_path / "bad")
    write_run(tmp_path / "good")
    assert {row["run"] for row in export(tmp_path, status=2)} == {"good"}
    assert "bad: This run was written in log format 2" in export.errors


def test_no_logs_leave_the_output_alone(tmp_path, export):
    export(tmp_path, "-o", tmp_path / "out.csv", status=2)
    assert "no LayerLens logs" in export.errors
    assert not (tmp_path / "out.csv").exists()
