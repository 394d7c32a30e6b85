"""`attach` over whole loops: it disturbs nothing, and counts steps as the optimizer does."""

import copy
import gc
import io
import pickle
import random
import subprocess
import sys
import weakref

import numpy as np
import pytest
import torch
from torch import nn
from torch.nn import functional as F

import tb_layerlens as ll
from tb_layerlens.reading.run import data_of
from tb_layerlens.records.measurement import Flag
from tests.cycles import held_by_cycles
from tests.pytorch.oracle import array, attach, check_stats
from tests.pytorch.small_models import Net, batches, mlp, same_state, train


def pytorchs_functions():
    from torch.optim import optimizer

    return [
        nn.Module.__call__,
        torch.Tensor.backward,
        torch.autograd.backward,
        torch.autograd.grad,
        torch.amp.GradScaler.step,
        nn.utils.clip_grad_value_,
        dict(optimizer._global_optimizer_pre_hooks),
        dict(optimizer._global_optimizer_post_hooks),
        torch.overrides._get_current_function_mode_stack(),
    ]


def adam(model):
    return torch.optim.Adam(model.parameters(), 0.01)


@pytest.mark.parametrize("every", [None, 7])
def test_training_is_the_same_to_the_bit(tmp_path, every):
    def training(folder):
        torch.manual_seed(0)
        random.seed(0)
        layer = nn.TransformerEncoderLayer(8, 2, 16, batch_first=True)
        model = nn.Sequential(
            nn.Linear(6, 16), nn.BatchNorm1d(16), nn.ReLU(True), nn.Unflatten(1, (2, 8)),
            nn.TransformerEncoder(layer, 2), nn.Flatten(), nn.Linear(16, 3),
        )  # fmt: skip
        lens, optimizer, seen = folder and attach(model, folder, every=every), adam(model), []
        for _ in range(3):
            seen += train(model.train(), optimizer, batches(8))
            with torch.no_grad():
                seen += model.eval()(batches(1)[0][0]).flatten().tolist()
        if lens:
            lens.close()
        return model, seen, torch.get_rng_state().tolist(), random.getstate()

    plain, logged = training(None), training(tmp_path)
    assert same_state(plain[0], logged[0])
    assert plain[1:] == logged[1:]
    assert len(data_of(ll.read(tmp_path)).validations) == 3


def test_nothing_is_left_on_the_model_or_in_pytorch(tmp_path):
    model = mlp(nn.BatchNorm1d(16))
    optimizer = adam(model)
    before, attributes = (
        pytorchs_functions(),
        [copy.deepcopy(list(vars(m))) for m in model.modules()],
    )
    lens = attach(model, tmp_path)
    train(model, optimizer, batches(2))
    loss = F.cross_entropy(model(batches(1)[0][0]), batches(1)[0][1])
    for twin in (copy.deepcopy(model), pickle.loads(pickled := pickle.dumps(model))):
        assert same_state(twin, model)
        twin(batches(1)[0][0]).sum().backward()
    assert b"layerlens" not in pickled
    assert not any(one._forward_hooks or one._backward_hooks for one in model.modules())
    loss.backward()
    lens.close()
    assert pytorchs_functions() == before
    assert [list(vars(one)) for one in model.modules()] == attributes
    assert not any(vars(one) or one._backward_hooks for one in model.parameters())
    assert ll.read(tmp_path).steps == [0, 1]


def test_every_steps_loss_and_rate_and_the_last_weights(tmp_path):
    model, losses, rates = mlp(), [], []
    optimizer = adam(model)
    schedule = torch.optim.lr_scheduler.StepLR(optimizer, 3, 0.5)
    with attach(model, tmp_path, every=5) as lens:
        for batch in batches(12):
            rates += schedule.get_last_lr()
            losses += train(model, optimizer, [batch])
            schedule.step()
        lens.log(val_loss=torch.tensor(0.25, requires_grad=True))
    run = ll.read(tmp_path)
    assert run.steps == [0, 5, 10]
    assert run.curve("loss")[1] == pytest.approx(losses)
    assert run.curve("learning_rate")[1] == pytest.approx(rates)
    assert [one.tolist() for one in run.curve("val_loss")] == [[11], [0.25]]
    np.testing.assert_array_equal(run.tensor("0/weight", "weight", 12), array(model[0].weight))
    assert data_of(run).starts[0].optimizer == "Adam"


@pytest.mark.parametrize("how", ["no_grad", "inference_mode", "eval"])
def test_validation_is_no_step(tmp_path, how):
    model, criterion, (x, y) = mlp(), nn.CrossEntropyLoss(), batches(1, 40)[0]
    optimizer = adam(model)
    scope = {"no_grad": torch.no_grad, "inference_mode": torch.inference_mode}.get(
        how, torch.enable_grad
    )
    with attach(model, tmp_path):
        for _ in range(2):
            train(model.train(), optimizer, batches(2), criterion)
            with scope():
                model.train(how != "eval")
                outputs = [model(x * 5), model(x)]
                criterion(outputs[1], y)
    run = ll.read(tmp_path)
    assert run.steps == [0, 1, 2, 3]
    assert {run.stats("2", "activation", step).count for step in run.steps} == {16 * 3}
    validations = data_of(run).validations
    assert list(validations) == [1, 3]
    assert validations[3].activations["2"].std == pytest.approx(array(outputs[0]).std(), rel=1e-5)


def test_a_resumed_training_goes_on_counting(tmp_path):
    model = mlp()
    optimizer = adam(model)
    with attach(model, tmp_path):
        train(model, optimizer, batches(3))
    torch.save((model.state_dict(), optimizer.state_dict()), saved := io.BytesIO())
    model = mlp()
    with attach(model, tmp_path):
        optimizer = adam(model)
        weights, state = torch.load(io.BytesIO(saved.getvalue()))
        model.load_state_dict(weights)
        optimizer.load_state_dict(state)
        train(model, optimizer, batches(2))
    assert ll.read(tmp_path).steps == [0, 1, 2, 3, 4]


@pytest.mark.parametrize("kind", [torch.optim.SGD, torch.optim.Adam])
def test_attaching_again_goes_on_and_closes_the_earlier_lens(tmp_path, kind):
    model = mlp()
    optimizer = kind(model.parameters(), 0.01)
    attach(model, tmp_path)
    train(model, optimizer, batches(2))
    with attach(model, tmp_path):
        train(model, optimizer, batches(2))
    assert ll.read(tmp_path).steps == [0, 1, 2, 3]
    assert not hasattr(nn.Module.__call__, "__wrapped__")


def test_a_sweep_that_closes_nothing_keeps_no_model_alive(tmp_path):
    models = []
    for trial in range(3):
        model = mlp()
        lens = attach(model, tmp_path / str(trial))
        train(model, adam(model), batches(2))
        model(batches(1)[0][0])
        models.append(weakref.ref(model))
    lens.close()
    gc.collect()
    assert [one() is None for one in models] == [True, True, False]
    assert [run.curve("loss")[0].tolist() for run in ll.runs(tmp_path).values()] == [[0, 1]] * 3


@pytest.mark.parametrize("fused", [False, True])
def test_steps_that_the_scaler_skips_count_also_after_resuming(tmp_path, fused):
    def training(count, saved=None):
        model, scaler, skipped = mlp(), torch.amp.GradScaler("cpu", 2.0**22), []
        parts = (model, optimizer := torch.optim.Adam(model.parameters(), fused=fused), scaler)
        for part, state in zip(parts, saved or (), strict=False):
            part.load_state_dict(state)
        with attach(model, tmp_path):
            for x, y in batches(count):
                optimizer.zero_grad()
                with torch.autocast("cpu", torch.float16):
                    loss = F.cross_entropy(model(x), y)
                scaler.scale(loss).backward()
                scale = scaler.get_scale()
                scaler.step(optimizer)
                scaler.update()
                skipped.append(scaler.get_scale() < scale)
        return skipped, [part.state_dict() for part in parts]

    skipped, saved = training(8)
    assert skipped[0] and not skipped[-1]
    skipped += training(2, saved)[0]
    run = ll.read(tmp_path)
    flags = [run.stats("0/weight", "update", step).flags for step in range(10)]
    assert [bool(one & Flag.STEP_SKIPPED) for one in flags] == skipped
    assert "non_finite" not in [one.rule for one in ll.diagnose(tmp_path)]


def test_a_critic_that_steps_more_often_numbers_the_steps(tmp_path):
    pair = nn.ModuleDict({"maker": nn.Linear(6, 6), "critic": nn.Linear(6, 1)})
    optimizers, losses = {name: adam(one) for name, one in pair.items()}, []
    with attach(pair, tmp_path):
        for at, (x, _) in enumerate(batches(9)):
            for name in ("critic", "maker")[: 1 + (at % 3 == 0)]:
                optimizers[name].zero_grad()
                loss = pair.critic(pair.maker(x)).mean() * (1 if name == "critic" else -1)
                loss.backward()
                optimizers[name].step()
                losses += [loss.item()] if name == "critic" else []
    run = ll.read(tmp_path)
    assert run.curve("loss")[1] == pytest.approx(losses)
    assert len(run.curve("loss_1")[1]) == 3


@pytest.mark.parametrize("attached", ["maker", "critic"])
def test_one_half_of_a_gan_hears_only_of_its_own_loss(tmp_path, attached):
    pair = {"maker": nn.Sequential(nn.Linear(6, 6)), "critic": nn.Sequential(nn.Linear(6, 1))}
    optimizers, losses = {name: adam(one) for name, one in pair.items()}, []
    with attach(pair[attached], tmp_path):
        for x, _ in batches(3):
            fake = pair["maker"](x)
            for name, given in (("critic", fake.detach()), ("maker", fake)):
                optimizers[name].zero_grad()
                loss = (pair["critic"](given) - len(name)).square().mean()
                loss.backward()
                optimizers[name].step()
                losses += [loss.item()] if name == attached else []
    run = ll.read(tmp_path)
    assert run.curve("loss")[1] == pytest.approx(losses)
    assert (run.steps, run.names("activation")) == ([0, 1, 2], ["0"])
    assert "loss_1" not in run.curves


def test_a_new_head_and_a_new_optimizer(tmp_path):
    model = mlp()
    with attach(model, tmp_path, every=2):
        first = adam(model)
        losses = train(model, first, batches(3))
        model[2] = nn.Linear(16, 5)
        losses += train(model, adam(model), batches(3))
    run = ll.read(tmp_path)
    assert run.curve("loss")[1] == pytest.approx(losses)
    assert [run.stats("2/bias", "weight_gradient", step).count for step in (2, 4)] == [3, 5]


def test_lazy_and_parametrized_modules(tmp_path):
    model = nn.Sequential(nn.LazyLinear(8), nn.utils.parametrizations.weight_norm(nn.Linear(8, 3)))
    with attach(model, tmp_path):
        train(model, adam(model), batches(2))
    run = ll.read(tmp_path)
    assert run.names("activation") == ["0", "1"]
    assert len(run.names("weight_gradient")) == 5


@pytest.mark.skipif(not hasattr(torch.jit, "script"), reason="This PyTorch has no TorchScript.")
def test_a_scripted_module(tmp_path):
    with pytest.warns(Warning):
        scripted = torch.jit.script(nn.Sequential(nn.Linear(8, 3)))
    model = nn.Sequential(nn.LazyLinear(8), scripted)
    with attach(model, tmp_path):
        train(model, adam(model), batches(2))
    run = ll.read(tmp_path)
    assert run.names("activation") == ["0", "1"]
    assert len(run.names("weight_gradient")) == 4
    with pytest.raises(ll.NotLoggedError, match="TorchScript"):
        run.stats("1/0", "activation", 1)


def test_an_error_in_the_loop_passes_through_and_training_can_go_on(tmp_path):
    model = mlp()
    optimizer, ((x, y),) = adam(model), batches(1)

    def broken():
        raise KeyboardInterrupt

    with attach(model, tmp_path):
        with pytest.raises(RuntimeError, match="shapes cannot be multiplied"):
            model(x.T)
        with pytest.raises(KeyboardInterrupt):
            optimizer.step(broken)
        wanted = array(model(x).detach())
        losses = train(model, optimizer, [(x, y)] * 2)
    run = ll.read(tmp_path)
    assert run.curve("loss")[1] == pytest.approx(losses)
    check_stats(run.stats("2", "activation", 0), wanted)


def test_passes_without_a_backward_pass_do_not_pile_up(tmp_path):
    model = mlp()
    with attach(model, tmp_path) as lens:
        train(model, optimizer := adam(model), batches(1))
        for x, _ in batches(50):
            model(x)
        assert lens._follower._step.listener is None
        train(model, optimizer, batches(2))
    assert ll.read(tmp_path).curve("loss")[0].tolist() == [0, 1, 2]


def test_a_change_between_steps_that_are_otherwise_alike(tmp_path):
    model = mlp()
    model[0].requires_grad_(False)
    optimizer = adam(model)
    with attach(model, tmp_path):
        train(model, optimizer, batches(2))
        model[0].requires_grad_(True)
        train(model, optimizer, batches(2) + batches(1, size=5) + batches(1))
    run = ll.read(tmp_path)
    assert [run.stats("0", "activation", at).count for at in (3, 4, 5)] == [256, 80, 256]
    check_stats(run.stats("0/weight", "weight_gradient", 5), array(model[0].weight.grad))


def test_updates_by_hand_whose_gradients_are_never_zeroed(tmp_path):
    with attach(model := mlp(), tmp_path):
        for x, y in batches(6):
            F.cross_entropy(model(x), y).backward()
            with torch.no_grad():
                for weight in model.parameters():
                    weight -= 0.01 * weight.grad
    assert [(one.rule, one.step) for one in ll.diagnose(tmp_path)] == [("stale_gradients", 1)]


@pytest.mark.parametrize("is_told", [False, True])
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_an_optimizer_of_copies_that_the_loop_writes_back(tmp_path, is_told, dtype):
    model = nn.Sequential(mlp(), nn.LayerNorm(3)).to(dtype)  # Its scale moves only now and then.
    weights = list(model.parameters())
    copies = [one.detach().double() for one in weights]
    optimizer, moves = torch.optim.Adam(copies, 1e-3), []
    with attach(model, tmp_path, **({"optimizer": optimizer} if is_told else {})):
        for x, y in batches(8):
            model.zero_grad()
            F.cross_entropy(model(x.to(dtype)), y).backward()
            for copied, weight in zip(copies, weights, strict=True):
                copied.grad = weight.grad.double()
            optimizer.step()
            moves.append(array(copies[0].to(dtype).double() - weights[0].double()))
            for copied, weight in zip(copies, weights, strict=True):
                weight.detach().copy_(copied)
    run = ll.read(tmp_path)
    logged = data_of(run).table("update", ["std"], run.names("update")[:1])["std"][0]
    np.testing.assert_allclose(logged, np.std(moves, axis=(1, 2)), rtol=1e-4)
    assert ll.diagnose(run) == []


def test_a_loop_that_updates_nothing_is_told_so(tmp_path):
    model = mlp()
    with pytest.warns(ll.LayerLensWarning, match="nothing has"), ll.attach(model, tmp_path):
        for x, y in batches(12):
            model.zero_grad()
            F.cross_entropy(model(x), y).backward()


def test_a_failure_of_ours_leaves_the_training_alone(tmp_path):
    def choose(name):
        raise OSError("no such thing")

    plain, model = mlp(), mlp()
    train(plain, adam(plain), batches(4))
    warns = pytest.warns(ll.LayerLensWarning, match="no such thing")
    with warns, ll.attach(model, tmp_path, layers=choose):
        train(model, adam(model), batches(4))
    assert same_state(plain, model)


def test_bad_arguments_name_their_cause(tmp_path):
    with pytest.raises(TypeError, match=r"nn\.ModuleDict"):
        ll.attach([mlp()], tmp_path)
    with pytest.raises(TypeError, match="optimizer must be"):
        ll.attach(mlp(), tmp_path, "adam")
    with pytest.raises(ValueError, match="steps in an epoch"):
        ll.attach(mlp(), tmp_path, every="epoch")


def test_the_one_line_needs_no_keras_and_closes_at_exit(tmp_path):
    script = """
import sys
sys.modules["keras"] = sys.modules["tensorflow"] = None
import torch, tb_layerlens as ll
from tests.pytorch.small_models import batches, mlp, train
model = mlp(torch.nn.Linear(16, 16), torch.nn.ReLU())
torch.nn.init.constant_(model[2].bias, -9)
ll.attach(model, sys.argv[1], strict=True)
train(model, torch.optim.SGD(model.parameters(), 0.1), batches(40))
"""
    done = subprocess.run([sys.executable, "-c", script, tmp_path], capture_output=True, text=True)
    assert (done.returncode, done.stderr) == (0, "")
    assert "All 16 units of layer 3 gave zero for every example" in done.stdout
    run = ll.read(tmp_path)
    assert (len(run.curve("loss")[0]), run.snapshot_steps[-1]) == (40, 40)


class TestCompiled:
    @pytest.fixture(autouse=True)
    def graphs(self):
        torch.compiler.reset()
        self.graphs = []

    def compile(self, thing, **how):
        def backend(graph, inputs):
            self.graphs.append(graph)
            return torch._dynamo.lookup_backend("aot_eager")(graph, inputs)

        return torch.compile(thing, backend=backend, **how)

    @pytest.mark.parametrize("whom", ["wrapper", "inner", "function"])
    def test_weights_are_logged_with_one_graph(self, tmp_path, whom):
        plain, model = mlp(nn.Dropout()), mlp(nn.Dropout())
        torch.manual_seed(1)
        wanted = train(torch.compile(plain, backend="aot_eager"), adam(plain), batches(5))
        torch.compiler.reset()
        compiled = self.compile(
            (lambda x: model(x)) if whom == "function" else model, fullgraph=True
        )
        with attach(compiled if whom == "wrapper" else model, tmp_path, every=2):
            torch.manual_seed(1)
            losses = train(compiled, adam(model), batches(5), nn.CrossEntropyLoss())
        assert (losses, len(self.graphs)) == (wanted, 1)
        run = ll.read(tmp_path)
        assert (run.steps, run.names("activation")) == ([0, 2, 4], [])
        check_stats(run.stats("0/weight", "weight_gradient", 4), array(plain[0].weight.grad))
        with pytest.raises(ll.NotLoggedError, match="eager=True"):
            run.stats("0", "activation", 2)

    def test_compiled_blocks_and_a_compiled_optimizer(self, tmp_path):
        model = mlp(self.compile(nn.Sequential(nn.Linear(16, 16), nn.Tanh())))
        optimizer = torch.optim.SGD(model.parameters(), 0.1)
        step = self.compile(optimizer.step)
        optimizer.step = lambda: step()
        with attach(model, tmp_path, every=2):
            losses = train(model, optimizer, batches(2))
            count = len(self.graphs)
            losses += train(model, optimizer, batches(3))
        run = ll.read(tmp_path)
        assert len(self.graphs) == count == 2
        assert run.curve("loss")[1] == pytest.approx(losses)
        assert run.names("activation") == ["0", "1", "2", "3"]

    def test_eager_gives_everything(self, tmp_path):
        model = mlp()
        compiled, wanted = self.compile(model), array(model[0](batches(1)[0][0]))
        with attach(compiled, tmp_path, every=2, eager=True):
            train(compiled, adam(model), batches(5))
        run = ll.read(tmp_path)
        assert (run.steps, len(self.graphs)) == ([0, 2, 4], 1)
        check_stats(run.stats("0", "activation", 0), wanted)
        assert run.stats("1", "activation_gradient", 4).count == 16 * 16
        assert torch._dynamo.eval_frame._stance.stance == "default"


def test_a_hand_written_loss_is_recognised(tmp_path):
    model = Net(lambda m, x: m.a(x), a=nn.Linear(6, 1))
    data = [(x, x[:, 0].clone()) for x, _ in batches(2)]
    with attach(model, tmp_path):
        train(model, adam(model), data, lambda p, y: ((p - y) ** 2).mean())
    (loss,) = data_of(ll.read(tmp_path)).data_facts[0].losses
    assert (loss.kind, loss.is_broadcast) == ("mse", True)


def test_the_copies_of_a_logged_step_are_freed_at_once(tmp_path):
    model = mlp()
    optimizer = torch.optim.SGD(model.parameters(), 0.1)

    def train_and_validate():
        for x, y in batches(5):
            train(model, optimizer, [(x, y)])
            with torch.no_grad():
                F.cross_entropy(model(x), y)

    with attach(model, tmp_path):
        train_and_validate()
        assert held_by_cycles(train_and_validate, torch.is_tensor) == []
    assert len(ll.read(tmp_path).steps) == 10


def test_a_step_that_goes_into_a_cuda_graph_is_told_of(tmp_path, monkeypatch):
    model, data = mlp(), batches(3)
    optimizer = torch.optim.SGD(model.parameters(), 0.1)
    with ll.attach(model, tmp_path):
        train(model, optimizer, data[:2])
        with monkeypatch.context() as patch, pytest.warns(ll.LayerLensWarning, match="CUDA graph"):
            patch.setattr("tb_layerlens.backends.torch.private.is_capturing", lambda: True)
            train(model, optimizer, data[2:])
    assert ll.read(tmp_path).steps == [0, 1]
