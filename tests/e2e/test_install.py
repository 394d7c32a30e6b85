"""The package as a teammate gets it: outside the checkout, without Node or TensorFlow."""

import os
import re
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
from uv import find_uv_bin

from tests.e2e.views import FORMAT_1, see_every_view

REPOSITORY = Path(__file__).parents[2]
USE = """
import importlib.util, sys, numpy, tb_layerlens as ll
assert ll.__file__.startswith(sys.prefix), ll.__file__
assert not any(map(importlib.util.find_spec, ["tensorflow", "keras"]))
with ll.Writer("logs/own", strict=True) as writer:
    writer.add("dense/kernel", "weight", numpy.float32([[1, 3]]), 0)
run = ll.read("logs/own")
assert run.stats("dense/kernel", "weight", 0).mean == 2
assert run.histogram("dense/kernel", "weight", 0)[0].sum() == 2
assert run.tensor("dense/kernel", "weight", 0).tolist() == [[1, 3]]
assert ll.diagnose(ll.read("logs/trained")) is not None
print(bool(sys.modules["tb_layerlens.records.measuring"].compiled))
"""
NEEDS_AN_EXTRA = """
import tb_layerlens as ll
for use in (lambda: ll.LayerLens, lambda: ll.watch(print), lambda: ll.read("s3://bucket/logs")):
    try:
        use()
    except (ImportError, ll.LayerLensError) as error:
        print(error)
"""


def call(*command, **options):
    done = subprocess.run([*map(str, command)], capture_output=True, text=True, **options)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


@pytest.fixture(scope="module")
def clone(tmp_path_factory):
    """A repository with the files of this checkout as they are now."""
    folder = tmp_path_factory.mktemp("clone")
    for name in ("pyproject.toml", "setup.py", "MANIFEST.in", "README.md", ".gitignore"):
        shutil.copy(REPOSITORY / name, folder)
    shutil.copytree(REPOSITORY / "tb_layerlens", folder / "tb_layerlens")
    git = ["git", "-C", folder, "-c", "user.name=test", "-c", "user.email=test@example.invalid"]
    for arguments in (["init"], ["add", "."], ["commit", "--no-gpg-sign", "-m", "Everything"]):
        call(*git, *arguments)
    return folder


def oldest_declared():
    text = (REPOSITORY / "pyproject.toml").read_text()
    declared = re.search(r"^dependencies = \[(.*?)^\]", text, re.M | re.S)[1]
    return [f"{name}=={least}" for name, least in re.findall(r'"([\w-]+)>=([\d.]+)"', declared)]


def oldest_setuptools():
    text = (REPOSITORY / "pyproject.toml").read_text()
    return re.search(r'^requires = \["(setuptools>=[\d.]+)"', text, re.M)[1].replace(">=", "==")


def python_of(version):
    pyenv = Path(os.environ.get("PYENV_ROOT", Path.home() / ".pyenv"))
    for python in [
        shutil.which(f"python{version}"),
        *pyenv.glob(f"versions/{version}*/bin/python"),
    ]:
        if python and subprocess.run([python, "-V"], capture_output=True).returncode == 0:
            return python
    return None


def oldest_python():
    """3.10 where there is one. The oldest NumPy has no build for the newest Pythons."""
    if python := python_of("3.10"):
        return python
    if sys.version_info >= (3, 13):
        pytest.skip("the oldest dependencies need Python 3.10 to 3.12")
    return sys.executable


def python_with_dependencies(python, venv, *more):
    """That of a new environment. It finds LayerLens itself when it runs in the repository."""
    uv = [find_uv_bin(), "--no-python-downloads"]
    call(*uv, "venv", "--python", python, venv)
    call(*uv, "pip", "install", "--python", venv, "-r", REPOSITORY / "pyproject.toml", *more)
    return venv / ("Scripts" if os.name == "nt" else "bin") / "python"


@pytest.mark.parametrize("source", ["wheel, newest", "git, oldest, no compiler"])
def test_an_install_writes_reads_and_shows(clone, tmp_path, tensorboard, open_tab, source):
    tripwires = tmp_path / "tripwires"
    tripwires.mkdir()
    for name in ("node", "npm", "npx"):
        (tripwires / name).write_text("#!/bin/sh\nexit 1\n")
        (tripwires / name).chmod(0o755)
    env = {name: value for name, value in os.environ.items() if name != "PYTHONPATH"}
    env["PATH"] = os.pathsep.join([str(tripwires), env["PATH"]])

    uv, venv = [find_uv_bin(), "--no-python-downloads"], tmp_path / "venv"
    programs = venv / ("Scripts" if os.name == "nt" else "bin")
    if source == "wheel, newest":
        python = sys.executable
        # The development environment has a build with the usual compiler and the newest setuptools.
        env |= {"CC": "clang"} if shutil.which("clang") else {}
        (oldest := tmp_path / "oldest.txt").write_text(oldest_setuptools())
        call(*uv, "build", "--python", python, "-b", oldest, "-o", tmp_path, clone, env=env)
        wanted = list(tmp_path.glob("*.whl"))  # Built from the source archive.
    else:
        python, env["CC"] = oldest_python(), "false"
        wanted = [f"git+{clone.as_uri()}", *oldest_declared()]
    call(*uv, "venv", "--python", python, venv, env=env)
    call(*uv, "pip", "install", "--python", venv, *wanted, env=env)

    shutil.copytree(FORMAT_1, tmp_path / "logs" / "trained")
    outside = {"cwd": tmp_path, "env": env}
    is_compiled = source == "wheel, newest" and shutil.which("cc")
    assert call(programs / "python", "-c", USE, **outside).strip() == str(bool(is_compiled))
    assert "own,0,dense/kernel,weight,2," in call(
        programs / "layerlens", "export", "logs", **outside
    )
    call(programs / "layerlens", "report", "logs", "-o", "report.html", **outside)
    server = tensorboard("logs", program=[programs / "tensorboard"], **outside)
    see_every_view(open_tab, server, "trained")

    hints = call(programs / "python", "-c", NEEDS_AN_EXTRA, **outside)
    assert re.findall(r'pip install "\.\[(\w+)]"', hints) == ["tensorflow", "tensorflow", "s3"]
    env["PATH"] = os.pathsep.join([str(programs), env["PATH"]])
    said = call(programs / "layerlens", "doctor", "logs", **outside)
    assert f"Kernel: {'compiled' if is_compiled else 'not compiled'}" in said
    for words in ("TensorBoard: finds the plugin", "JAX: not installed", "Run trained: steps 0 to"):
        assert words in said
    for kernel in venv.rglob("tb_layerlens/records/_kernel.*.so"):
        kernel.unlink()  # uv links it to its cache.
        kernel.write_bytes(b"for another machine")
        for command in (["layerlens", "doctor"], ["python", "-c", USE]):
            done = subprocess.run(command, capture_output=True, text=True, **outside)
            assert re.search("does not load|could not load its compiled", done.stdout + done.stderr)
            assert done.returncode == (command[0] == "layerlens")
