"""What `torch.save` writes, checked against `torch.load`."""

import contextlib
import json
import os
import random
import subprocess
import sys
import zipfile

import numpy as np
import pytest
import torch
from torch import nn

import tb_layerlens as ll


@pytest.fixture(params=["zip", "old"])
def save(request, tmp_path):
    def save(thing, name="model.pt", **options):
        path = tmp_path / name
        path.parent.mkdir(exist_ok=True)
        torch.save(thing, path, _use_new_zipfile_serialization=request.param == "zip", **options)
        return path

    save.is_zip = request.param == "zip"
    return save


def network():
    torch.manual_seed(0)
    parts = [nn.Conv2d(3, 4, 3), nn.BatchNorm2d(4), nn.Flatten(), nn.Linear(4, 4), nn.Linear(4, 4)]
    parts[4].weight = parts[3].weight
    return nn.Sequential(*parts).to(memory_format=torch.channels_last)


def assert_same(weights, expected):
    assert list(weights) == list(expected)
    for name, tensor in expected.items():
        ours = weights[name]
        assert (ours.shape, f"torch.{ours.dtype.name}") == (tensor.shape, str(tensor.dtype)), name
        flat = tensor.detach().clone(memory_format=torch.contiguous_format).reshape(-1)
        assert ours.tobytes() == flat.view(torch.uint8).numpy().tobytes(), name


@pytest.mark.parametrize("protocol", [2, 4])
def test_a_state_dict_and_a_whole_module(save, protocol):
    for thing in (network().state_dict(), network()):
        path = save(thing, pickle_protocol=protocol)
        loaded = torch.load(path, weights_only=False)
        expected = loaded.state_dict() if isinstance(loaded, nn.Module) else loaded
        assert_same(ll.open_checkpoint(path), expected)


def test_views_of_one_storage(save):
    base = torch.randn(6, 5, 4)
    half = base.bfloat16()
    views = [base, base[2], base[1:, ::2, 3], base.permute(2, 0, 1), base[3, 2, 1], base[6:]]
    views += [base[0, :, :1].expand(5, 7), base[:, :1, 2:3], half.transpose(0, 1), half[4:]]
    path = save({f"view{at}": view for at, view in enumerate(views)})
    weights = ll.open_checkpoint(path)
    assert_same(weights, torch.load(path, weights_only=False))
    region = (slice(1, 3), slice(2, 5), slice(0, 2))
    assert (weights.entry("view3").tensor[region] == views[3][region].numpy()).all()


def test_every_type(save):
    names = ["float64", "float16", "bfloat16", "int64", "int32", "int16", "int8", "uint8", "bool"]
    names += ["complex64", "complex128"]
    # PyTorch itself cannot load these from its old format.
    names += ["float8_e4m3fn", "float8_e5m2", "uint16", "uint32"] * save.is_zip
    path = save({name: (torch.rand(3, 2) * 9).to(getattr(torch, name))[1:] for name in names})
    assert_same(ll.open_checkpoint(path), torch.load(path, weights_only=False))


def test_a_training_checkpoint_sets_the_model_apart(save):
    model = network()
    optimizer = torch.optim.Adam(model.parameters())
    model(torch.randn(2, 3, 3, 3)).sum().backward()
    optimizer.step()
    rest = {"epoch": 3, "best": torch.tensor(0.5), "numpy": np.arange(3), "classes": {"a", "b"}}
    saved = {"state_dict": model.state_dict(), "optimizer_states": [optimizer.state_dict()]}
    weights = ll.open_checkpoint(save(rest | saved, "epoch=3-step=40.ckpt"))
    assert_same(weights, model.state_dict())
    moment = weights.entry("optimizer_states.0.state.0.exp_avg")
    assert (moment.role, weights.entry("best").role) == ("optimizer", "other")
    assert (moment.read() == optimizer.state[model[0].weight]["exp_avg"].numpy()).all()
    assert weights.entry("state_dict.0.bias").name == "0.bias"


def test_several_models_keep_their_keys(save):
    models = {"generator": nn.Linear(2, 3), "critic": nn.Linear(3, 1)}
    path = save({name: model.state_dict() for name, model in models.items()})
    assert_same(ll.open_checkpoint(path), nn.ModuleDict(models).state_dict())


def test_a_sparse_tensor_costs_only_itself(save):
    dense = {"dense": torch.eye(3)}
    weights = ll.open_checkpoint(save({"sparse": torch.eye(3).to_sparse(), **dense}))
    assert_same(weights, dense)
    with pytest.raises(ll.LayerLensError, match=r"'sparse' is of a kind that is not read"):
        weights["sparse"]


def test_folders_and_shards(save, tmp_path):
    state = network().state_dict()
    places = {key: f"pytorch_model-0000{1 + (at > 3)}-of-00002.bin" for at, key in enumerate(state)}
    for shard in set(places.values()):
        path = save({k: v for k, v in state.items() if places[k] == shard}, f"sharded/{shard}")
    path.with_name("pytorch_model.bin.index.json").write_text(json.dumps({"weight_map": places}))
    save({"state": {}, "param_groups": []}, "sharded/optimizer.pt")
    for spelling in (path, path.parent, tmp_path):
        assert_same(ll.open_checkpoint(spelling), state)
    for epoch in (10, 9):
        save({"epoch": torch.tensor(epoch)}, f"series/epoch_{epoch}.pth")
    assert ll.open_checkpoint(tmp_path / "series")["epoch"] == 10


def test_saved_data_does_not_hide_a_model_of_another_format(save, tmp_path):
    from safetensors.numpy import save_file

    save(torch.zeros(3), "data.pt")
    save(torch.zeros(3), "model/later.pt")
    save_file({"w": np.ones(2)}, tmp_path / "model" / "m.safetensors")
    assert (
        list(ll.open_checkpoint(tmp_path)) == list(ll.open_checkpoint(tmp_path / "model")) == ["w"]
    )


def test_a_file_that_was_zipped_again(tmp_path):
    torch.save(network().state_dict(), tmp_path / "first.pt")
    with (
        zipfile.ZipFile(tmp_path / "first.pt") as first,
        zipfile.ZipFile(tmp_path / "again.pt", "w", zipfile.ZIP_DEFLATED) as again,
    ):
        for name in first.namelist():
            again.writestr(name, first.read(name))
    assert_same(ll.open_checkpoint(tmp_path / "again.pt"), network().state_dict())


def test_nothing_in_a_file_is_imported_or_called(save, tmp_path):
    class Call:
        def __reduce__(self):
            return os.mkdir, (str(tmp_path / "called"),)

    path = save({"call": Call(), "model": network()})
    script = (
        "import sys; from tb_layerlens.cli import main; sys.argv[1:] = ['weights', sys.argv[1]]\n"
        "try: main()\n"
        "finally: assert 'torch' not in sys.modules"
    )
    result = subprocess.run([sys.executable, "-c", script, path], capture_output=True, text=True)
    assert (result.returncode, "1.running_var" in result.stdout) == (0, True), result.stderr
    assert not (tmp_path / "called").exists()
    torch.load(path, weights_only=False)
    assert (tmp_path / "called").exists()


def test_damage_is_named_and_never_crashes(save):
    path = save(network().state_dict())
    data, chance = path.read_bytes(), random.Random(0)
    for size in range(30, len(data), 97):
        path.write_bytes(data[:size])
        with pytest.raises(ll.LayerLensError, match=r"model\.pt.*(cut|corrupt)"):
            ll.open_checkpoint(path)
    for _ in range(1_500):
        at = chance.randrange(len(data))
        path.write_bytes(data[:at] + chance.randbytes(1) + data[at + 1 :])
        with contextlib.suppress(ll.LayerLensError):
            for entry in ll.open_checkpoint(path).entries:
                assert entry.read().shape == entry.shape


def test_a_file_with_much_beside_its_tensors(save):
    path = save({"vocabulary": [f"word {at}" for at in range(30_000)], "w": torch.ones(2)})
    assert_same(ll.open_checkpoint(path), {"w": torch.ones(2)})
