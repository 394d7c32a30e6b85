"""Loops as people copy them from tutorials, sound and with their usual slips."""

import pytest
import torch
from torch import nn
from torch.nn import functional as F
from torch.nn.utils import parametrizations, prune

import tb_layerlens as ll
from tb_layerlens.errors import NotLoggedError
from tests.pytorch.small_models import Net, batches, mlp, train


def adam(*parts):
    return torch.optim.Adam(nn.ModuleList(parts).parameters(), 0.01)


def faults(lens):
    return [(one.severity, one.rule) for one in lens.findings if one.severity != "note"]


@pytest.mark.parametrize("slip", ["no backward", "wrapped anew", "zeroed too late"])
def test_gradients_that_never_reach_the_update_are_no_matter_of_the_rate(tmp_path, slip):
    optimizer = adam(model := mlp())
    with ll.attach(model, tmp_path, strict=True) as lens:
        for x, y in batches(30):
            loss = F.cross_entropy(model(x), y)
            if slip == "wrapped anew":
                loss = torch.tensor(loss.item(), requires_grad=True)
            if slip != "no backward":
                loss.backward()
            optimizer.zero_grad()
            optimizer.step()
    (found,) = lens.findings
    assert ("zero_grad()" if slip == "zeroed too late" else "loss.backward()") in found.advice
    assert "learning rate" not in found.advice


@pytest.mark.parametrize("forgets", [True, False])
def test_an_optimizer_that_never_steps(tmp_path, forgets):
    model = mlp()
    optimizers = adam(model[2]), adam(model[0])
    with ll.attach(model, tmp_path, strict=True) as lens:
        for x, y in batches(80):
            model.zero_grad()
            F.cross_entropy(model(x), y).backward()
            for one in optimizers[: 1 if forgets else 2]:
                one.step()
    told = [(one.severity, one.rule, one.layer) for one in lens.findings]
    assert told == [("warning", "not_optimized", "0")] * forgets


def test_an_optimizer_that_joins_later_and_steps_last(tmp_path):
    model = mlp()
    head, body = adam(model[2]), adam(model[0])
    with ll.attach(model, tmp_path, strict=True, stop_on="warning") as lens:
        for at, (x, y) in enumerate(batches(121)):
            before = model[0].weight.detach().clone()
            model.zero_grad()
            F.cross_entropy(model(x), y).backward()
            head.step()
            if at >= 75:
                body.step()
    update = ll.read(tmp_path).stats("0/weight", "update", 120)
    assert update.norm == pytest.approx((model[0].weight - before).norm().item(), rel=1e-5)
    assert (faults(lens), lens.should_stop) == ([], False)


def test_two_models_that_are_each_zeroed_before_their_own_backward_pass(tmp_path):
    models = nn.ModuleDict({"a": mlp(), "b": mlp()})
    optimizers = list(map(adam, models.values()))
    with ll.attach(models, tmp_path, strict=True, every=1) as lens:
        for x, y in batches(40):
            for model, optimizer in zip(models.values(), optimizers, strict=True):
                optimizer.zero_grad()
                F.cross_entropy(model(x), y).backward()
            for optimizer in optimizers:
                optimizer.step()
    assert len(ll.read(tmp_path).table("weight_gradient")["step"]) == 40 * 8
    assert faults(lens) == []


def test_a_part_that_an_optimizer_holds_but_that_runs_without_gradients(tmp_path):
    model = mlp()
    optimizer = adam(model)
    with ll.attach(model, tmp_path, strict=True) as lens:
        for x, y in batches(20):
            with torch.no_grad():
                features = model[0](x)
            train(model[2], optimizer, [(features, y)])
    assert faults(lens) == [("warning", "no_gradient")]


@pytest.mark.parametrize("way", ["plain list", "frozen", "optimized"])
def test_layers_that_the_model_does_not_hold(tmp_path, way):
    hidden = nn.Linear(6, 6).requires_grad_(way != "frozen")
    model = Net(lambda m, x: m.out(m.hidden[0](x)), hidden=[hidden], out=mlp())
    with ll.attach(model, tmp_path, strict=True) as lens:
        train(model, adam(model, hidden) if way == "optimized" else adam(model), batches(80))
    assert faults(lens) == [("warning", "not_optimized")] * (way == "plain list")
    assert way != "plain list" or "nn.ModuleList" in lens.findings[0].advice


def test_a_teacher_beside_its_student_has_no_gradient_and_no_warning(tmp_path):
    teacher, student = mlp(), mlp()
    train(teacher, its_own := adam(teacher), batches(40))  # Its last gradients stay on it.
    optimizer = adam(student)
    with ll.attach(nn.ModuleDict({"t": teacher, "s": student}), tmp_path, strict=True) as lens:
        for x, _ in batches(80):
            with torch.no_grad():
                wanted = teacher(x)
            train(student, optimizer, [(x, wanted)], F.mse_loss)
    assert its_own.state
    assert faults(lens) == []
    with pytest.raises(NotLoggedError, match="no gradient"):
        ll.read(tmp_path).stats("t/0/weight", "weight_gradient", 0)


def test_an_actor_that_trains_in_every_other_step_is_logged_to_the_end(tmp_path):
    actor, critic = mlp(), nn.Linear(3, 1)
    of_actor, of_critic = adam(actor), adam(critic)
    with ll.attach(nn.ModuleDict({"actor": actor, "critic": critic}), tmp_path, strict=True):
        for at, (x, _) in enumerate(batches(320)):
            train(critic, of_critic, [(x[:, :3], x[:, :1])], F.mse_loss)
            if at % 2 == 0:
                of_actor.zero_grad()
                (critic(actor(x).tanh()).mean() + 50).backward()
                of_actor.step()
    run = ll.read(tmp_path)
    assert [step for step in run.steps if step > 250] == [260, 261, 280, 281, 300, 301]
    assert run.stats("actor/0", "activation", 301).count == 16 * 16


@pytest.mark.parametrize(
    ("change", "name"),
    [
        (lambda layer: prune.l1_unstructured(layer, "weight", 0.3), "0/weight_orig"),
        (parametrizations.spectral_norm, "0/parametrizations/weight/original"),
    ],
    ids=["pruning", "spectral norm"],
)
def test_a_weight_that_moves_amid_training_is_logged_under_its_new_name(tmp_path, change, name):
    optimizer = adam(model := mlp())
    weight = model[0].weight
    with ll.attach(model, tmp_path, strict=True, every=220):
        train(model, optimizer, batches(5))
        change(model[0])  # The watch checks the weights before the next logged step.
        train(model, optimizer, batches(220))
    run = ll.read(tmp_path)
    assert run.steps[-1] == 220
    assert run.tensor(name, "weight", 225).tolist() == weight.tolist()


@pytest.mark.filterwarnings("ignore")
def test_a_quantizer_whose_bounds_begin_empty_and_infinite(tmp_path):
    from torch.ao import quantization

    model = nn.Sequential(quantization.QuantStub(), *mlp(), quantization.DeQuantStub())
    model.qconfig = quantization.get_default_qat_qconfig("x86")
    quantization.prepare_qat(model, inplace=True)
    with ll.attach(model, tmp_path, strict=True) as lens:
        train(model, adam(model), batches(5))
    assert (ll.read(tmp_path).steps, lens.findings) == ([0, 1, 2, 3, 4], [])


@pytest.mark.parametrize("function", [F.softmax, F.log_softmax])
@pytest.mark.parametrize("kind", ["kl", "ctc"])
def test_losses_that_take_the_logs_of_probabilities(tmp_path, kind, function):
    def loss_of(outputs, targets):
        given = function(outputs, 1)
        if kind == "kl":
            return F.kl_div(given, F.one_hot(targets, 3).float(), reduction="batchmean")
        return nn.CTCLoss()(given.view(4, 4, 3), targets[:4, None] % 2 + 1, [4] * 4, [1] * 4)

    with ll.attach(model := mlp(), tmp_path, strict=True) as lens:
        train(model, adam(model), batches(3), loss_of)
    assert faults(lens) == [("warning", "output_mismatch")] * (function is F.softmax)


def test_optimizing_the_input_of_a_frozen_model(tmp_path):
    model, (x, _) = mlp().requires_grad_(False), batches(1)[0]
    image = (-x).requires_grad_()
    optimizer = torch.optim.Adam([image], 0.05)
    with ll.attach(model, tmp_path, optimizer, strict=True) as lens:
        train(model, optimizer, [(image, model(x))] * 60, F.mse_loss)
    assert faults(lens) == []


def test_a_critic_that_rises_to_meet_its_returns_is_told_to_scale_them(tmp_path):
    def loss_of(values, returns):  # As PPO writes it, beside the policy's.
        return 0.5 * (values.flatten() - returns).square().mean() + values.std() * 0

    model = nn.Sequential(nn.Linear(6, 16), nn.ReLU(), nn.Linear(16, 1))
    model[2].weight.data *= 20
    data = [(x, x[:, 0] + at) for at, (x, _) in enumerate(batches(400))]
    with ll.attach(model, tmp_path, strict=True) as lens:
        train(model, adam(model), data, loss_of)
    (found,) = (one for one in lens.findings if one.rule == "activation_growth")
    assert (found.severity, found.layer) == ("note", "2")
    assert "scale those" in found.advice


@pytest.mark.parametrize("factor", [0.3, 1e-4])
def test_a_penalty_that_outweighs_the_task(tmp_path, factor):
    def loss_of(outputs, targets):
        penalty = sum(one.abs().sum() for one in (model[0].weight, model[2].weight))
        return F.cross_entropy(outputs, targets) + factor * penalty

    optimizer = torch.optim.Adam((model := mlp()).parameters(), 0.003)
    schedule = torch.optim.lr_scheduler.StepLR(optimizer, 1, 0.1)
    with ll.attach(model, tmp_path, strict=True) as lens:
        for count in (200, 300):
            train(model, optimizer, batches(count, 64), loss_of)
            schedule.step()
    assert faults(lens) == [("warning", "no_progress")] * (factor == 0.3)
    assert factor != 0.3 or "further term" in lens.findings[0].advice
