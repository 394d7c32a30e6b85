import argparse
import subprocess
import sys
from types import SimpleNamespace

import pytest
from werkzeug.test import Client

import tb_layerlens as ll
from tb_layerlens.plugin.context import parse_logdir_spec
from tb_layerlens.plugin.loader import LayerLensLoader


def load(logdir, *arguments):
    loader, parser = LayerLensLoader(), argparse.ArgumentParser()
    loader.define_flags(parser)
    return loader.load(SimpleNamespace(logdir=logdir, flags=parser.parse_args(arguments)))


def list_runs(plugin):
    return Client(plugin.get_plugin_apps()["/runs"]).get("/").json


def test_the_entry_module_is_light():
    code = "import sys, tb_layerlens.plugin.loader; print('numpy' in sys.modules)"
    assert subprocess.check_output([sys.executable, "-c", code], text=True).strip() == "False"


def test_a_broken_install_leaves_tensorboard_running(monkeypatch, caplog):
    monkeypatch.setitem(sys.modules, "tb_layerlens.plugin.plugin", None)
    assert load("logs") is None
    assert "LayerLens did not load" in caplog.text


def test_our_own_flag_replaces_the_logdir(tmp_path):
    with ll.Writer(tmp_path / "ours" / "run") as writer:
        writer.add("dense", "activation", [1.0], step=0)
    assert not load(str(tmp_path / "theirs")).is_active()
    plugin = load(str(tmp_path / "theirs"), f"--layerlens_logdir={tmp_path / 'ours'}")
    assert plugin.is_active()
    assert list_runs(plugin)["runs"] == ["run"]


def test_a_provider_without_files_is_explained():
    (problem,) = list_runs(load(""))["problems"]
    assert "without files" in problem
    assert "--layerlens_logdir" in problem


def test_a_root_that_cannot_be_searched_is_named():
    (problem,) = list_runs(load("nosuchscheme://bucket"))["problems"]
    assert "nosuchscheme" in problem


@pytest.mark.parametrize(
    ("spec", "roots"),
    [
        ("a:/x/y,b:s3://bucket/logs", {"a": "/x/y", "b": "s3://bucket/logs"}),
        ("/x/with:colon", {"": "/x/with:colon"}),
        ("gs://bucket,logs", {"gs://bucket": "gs://bucket", "logs": "logs"}),
        ("", {}),
    ],
)
def test_logdir_spec(spec, roots):
    assert parse_logdir_spec(spec) == roots
