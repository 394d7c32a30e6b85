"""What `attach` logs of one step, against hand-written hooks."""

import itertools

import numpy as np
import pytest
import torch
from torch import nn
from torch.nn import functional as F
from torch.nn.utils.rnn import pack_padded_sequence
from torch.utils.checkpoint import checkpoint

import tb_layerlens as ll
from tb_layerlens.reading.run import data_of
from tb_layerlens.records.facts import Axes
from tb_layerlens.records.measurement import Flag
from tests.pytorch.oracle import Oracle, array, attach, check_stats, compare_one_step
from tests.pytorch.small_models import Net, batches, mlp

((X, Y),) = batches(1)


@pytest.fixture(autouse=True, params=["host", "device"])
def path(request, monkeypatch):
    if request.param == "device":
        monkeypatch.setenv("_LAYERLENS_FORCE_DEVICE", "1")


def classify(model):
    return F.cross_entropy(model(X), Y)


def axes_of(run, name):
    return data_of(run).series[name, "activation"].axes


def test_all_kinds_of_a_model_with_dropout_and_normalisation(tmp_path):
    model = mlp(nn.BatchNorm1d(16), nn.Dropout(0.3))
    run = compare_one_step(model, classify, tmp_path, lambda w: torch.optim.Adam(w, 0.01))
    assert run.names("activation") == ["0", "1", "2", "3", "4"]
    check_stats(run.stats("input", "input", 0), array(X))
    check_stats(run.stats("target", "target", 0), array(Y))
    assert run.curve("learning_rate")[1] == pytest.approx([0.01])
    assert run.problems == []


@pytest.mark.parametrize("shape", [(8, 6), (8, 5, 6)], ids=["plain", "view"])
def test_activations_in_place(tmp_path, shape):
    x = torch.randn(shape)
    model = nn.Sequential(nn.Linear(6, 16), nn.ReLU(inplace=True), nn.Linear(16, 3))
    run = compare_one_step(model, lambda m: m(x).square().mean(), tmp_path)
    assert run.stats("0", "activation", 0).min < 0


def test_a_residual_sum_in_place_on_a_slice(tmp_path):
    def forward(m, x):
        h = m.a(x)
        h[..., :2] += m.b(x)
        return m.c(h.mul_(2))

    model = Net(forward, a=nn.Linear(6, 4), b=nn.Linear(6, 2), c=nn.Linear(4, 1))
    x = torch.randn(4, 3, 6)
    compare_one_step(model, lambda m: m(x).square().mean(), tmp_path)


def test_shared_modules_and_tied_weights(tmp_path):
    def forward(m, tokens):
        return m.head(m.mix(m.mix(m.embed(tokens)).tanh_() + 1))

    model = Net(forward, embed=nn.Embedding(9, 4), mix=nn.Linear(4, 4), head=nn.Linear(4, 9))
    model.head.weight = model.embed.weight
    tokens = torch.randint(9, (5, 3))
    run = compare_one_step(model, lambda m: F.cross_entropy(m(tokens).mT, tokens), tmp_path)
    assert "mix#2" in run.names("activation")
    assert "head/weight" not in run.names("weight")


def test_tuple_and_dict_outputs(tmp_path):
    pair = Net(lambda m, x: (m.a(x) * 2, x.sum(1) * m.a.bias[0]), a=nn.Linear(6, 3))
    named = Net(lambda m, x: {"logits": m.a(x) + 1, "rest": x * 3}, a=nn.Linear(3, 3))

    def forward(m, x):
        first, second = m.pair(x)
        return m.named(first)["logits"] + second[:, None] * torch.arange(3)

    run = compare_one_step(Net(forward, pair=pair, named=named), classify, tmp_path)
    assert {"pair:0", "pair:1", "named:logits", "named:rest"} <= {*run.names("activation")}


def test_packed_sequences(tmp_path):
    x = pack_padded_sequence(torch.randn(5, 3, 6), [5, 3, 2])
    model = Net(lambda m, x: m.head(m.lstm(x)[0].data), lstm=nn.LSTM(6, 4), head=nn.Linear(4, 1))
    run = compare_one_step(model, lambda m: m(x).square().mean(), tmp_path)
    assert run.stats("lstm:0", "activation", 0).count == 10 * 4


@pytest.mark.parametrize("batch_first", [False, True])
def test_time_first_and_batch_first(tmp_path, batch_first):
    model = Net(
        lambda m, x: m.head(m.gru(m.embed(x))[0]),
        embed=nn.Embedding(9, 6),
        gru=nn.GRU(6, 4, batch_first=batch_first),
        head=nn.Linear(4, 2),
    )
    tokens = torch.randint(9, (7, 3))
    run = compare_one_step(model, lambda m: m(tokens).square().mean(), tmp_path)
    wanted = Axes(0 if batch_first else 1, -1)
    assert [axes_of(run, name) for name in ("embed", "gru:0", "head")] == [wanted] * 3
    assert axes_of(run, "gru:1") == Axes(1, -1)


@pytest.mark.parametrize("memory", [torch.contiguous_format, torch.channels_last])
def test_channels_first(tmp_path, memory):
    model = nn.Sequential(nn.Conv2d(3, 5, 3), nn.ReLU(), nn.MaxPool2d(2), nn.Flatten())
    with torch.no_grad():
        model[0].bias[[1, 3]] = -100
    x = torch.randn(32, 3, 14, 14).contiguous(memory_format=memory)
    run = compare_one_step(model, lambda m: m(x).square().mean(), tmp_path)
    assert axes_of(run, "2") == Axes(0, 1)
    (units,) = data_of(run).units("1", [0])
    assert np.flatnonzero(units.active == 0).tolist() == [1, 3]


def test_attention_and_a_transformer_layer(tmp_path):
    model = nn.Sequential(nn.TransformerEncoderLayer(8, 2, 16), nn.Linear(8, 2))
    x = torch.randn(5, 3, 8)
    run = compare_one_step(model, lambda m: m(x).square().mean(), tmp_path)
    assert "0/relu" in run.names("activation")
    assert axes_of(run, "0/linear1") == axes_of(run, "1") == Axes(1, -1)
    assert list(data_of(run).internals([0])[0].attention) == ["0/self_attn"]


def test_a_frozen_weight_in_float8(tmp_path):
    model = nn.Linear(6, 3)
    values = torch.randn(300, 300).to(torch.float8_e4m3fn)
    model.register_buffer("base", values)
    optimizer = torch.optim.SGD(model.parameters(), 0.1)
    with attach(model, tmp_path):
        F.cross_entropy(model(X @ model.base.float()[:6, :6]), Y).backward()
        optimizer.step()
    run = ll.read(tmp_path)
    check_stats(run.stats("base", "weight", 0), array(values.float()))
    np.testing.assert_array_equal(run.tensor("base", "weight", 0).astype("f"), values.float())


def test_sparse_embeddings(tmp_path):
    model = nn.Sequential(nn.Embedding(50, 4, sparse=True), nn.Linear(4, 2))
    tokens = torch.tensor([[1, 2, 2], [7, 1, 9]])
    run = compare_one_step(model, lambda m: m(tokens).square().mean(), tmp_path)
    stats = run.stats("0/weight", "weight_gradient", 0)
    assert (stats.zero, bool(stats.flags & Flag.SPARSE)) == (46 * 4, True)


def test_frozen_parts_and_lora(tmp_path):
    base = nn.Linear(16, 16).requires_grad_(False)
    lora = Net(
        lambda m, x: m.base(x) + m.up(m.down(x)),
        base=base,
        down=nn.Linear(16, 2),
        up=nn.Linear(2, 16),
    )
    model = mlp(lora)
    model[0].requires_grad_(False)
    run = compare_one_step(model, classify, tmp_path)
    with pytest.raises(ll.NotLoggedError, match="frozen"):
        run.stats("2/base/weight", "weight_gradient", 0)
    with pytest.raises(ll.NotLoggedError, match="no trained weight comes before"):
        run.stats("0", "activation_gradient", 0)


@pytest.mark.parametrize("fused", [False, True])
def test_autocast_with_a_scaler_and_clipping(tmp_path, fused):
    model, scale = mlp(), 2.0**10
    oracle = Oracle(model)
    with torch.autocast("cpu", torch.float16):
        loss = classify(oracle.model)
    oracle.backward(loss * scale)
    optimizer = torch.optim.SGD(model.parameters(), 0.1, fused=fused)
    scaler = torch.amp.GradScaler("cpu", scale)
    with attach(model, tmp_path):
        with torch.autocast("cpu", torch.float16):
            scaled = scaler.scale(classify(model))
        scaled.backward()
        scaler.unscale_(optimizer)
        norm = nn.utils.clip_grad_norm_(model.parameters(), 0.01)
        scaler.step(optimizer)
    run = ll.read(tmp_path)
    for (name, kind), (values,) in oracle.expected().items():
        if kind != "update":
            check_stats(run.stats(name, kind, 0), values / (scale if "gradient" in kind else 1))
    wanted = {"loss": loss.item(), "loss_scale": scale, "gradient_norm": norm.item(), "clipped": 1}
    assert run.metrics(0) == pytest.approx(wanted | {"learning_rate": 0.1})


def test_accumulation_pools_the_micro_batches(tmp_path):
    model, data = mlp(), [*batches(2), *batches(1, size=5)]
    oracle, optimizer, total = Oracle(model), torch.optim.SGD(model.parameters(), 0.1), 0
    for x, y in data:
        oracle.backward(F.cross_entropy(oracle.model(x), y) / 3)
    nn.utils.clip_grad_value_(oracle.model.parameters(), 1e-3)
    torch.optim.SGD(oracle.model.parameters(), 0.1).step()
    with attach(model, tmp_path):
        for x, y in data:
            loss = F.cross_entropy(model(x), y) / 3
            loss.backward()
            total += loss.item()
        nn.utils.clip_grad_value_(model.parameters(), 1e-3)
        optimizer.step()
    run = oracle.check(tmp_path)
    assert run.steps == [0]
    assert run.names("activation") == ["0", "1", "2"]
    assert run.stats("input", "input", 0).count == 37 * 6
    assert (run.metrics(0)["loss"], run.metrics(0)["clipped"]) == pytest.approx((total, 1))


@pytest.mark.parametrize("reentrant", [False, True])
def test_activation_checkpointing(tmp_path, reentrant):
    def forward(m, x):
        x = m.stem(x)
        for block in (m.a, m.b, m.a):
            x = checkpoint(block, x, use_reentrant=reentrant) if m.saves else block(x)
        return x[:, :3]

    blocks = {name: nn.Sequential(nn.Linear(8, 8), nn.Dropout(0.2), nn.Tanh()) for name in "ab"}
    model = Net(forward, stem=nn.Linear(6, 8), **blocks, saves=False)
    oracle, optimizer = Oracle(model), torch.optim.SGD(model.parameters(), 0.1)
    torch.manual_seed(1)
    oracle.backward(classify(oracle.model))
    torch.optim.SGD(oracle.model.parameters(), 0.1).step()
    model.saves = True
    with attach(model, tmp_path):
        torch.manual_seed(1)
        classify(model).backward()
        optimizer.step()
    assert {*oracle.check(tmp_path).names("activation")} == {*oracle.outputs}


def test_an_optimizer_with_a_closure(tmp_path):
    def step(model):
        def closure():
            optimizer.zero_grad()
            loss = classify(model)
            loss.backward()
            return loss

        optimizer = torch.optim.LBFGS(model.parameters(), max_iter=5)
        return optimizer.step(closure).item()

    model = mlp()
    oracle, twin = Oracle(model), mlp()
    oracle.backward(classify(oracle.model))
    step(twin)
    oracle.model.load_state_dict(twin.state_dict())
    with attach(model, tmp_path):
        losses = [step(model), step(model)]
    assert oracle.check(tmp_path).curve("loss")[1] == pytest.approx(losses)


def by_hand(model):
    def step():
        loss = classify(model)
        loss.backward()
        for weight in model.parameters():
            weight.data -= 0.1 * weight.grad
        model.zero_grad()
        return loss.item()

    return step


def within_the_backward_pass(model):
    optimizers = {weight: torch.optim.SGD([weight], 0.1) for weight in model.parameters()}

    def update(weight):
        optimizers[weight].step()
        optimizers[weight].zero_grad()

    def step():
        (loss := classify(model)).backward()
        return loss.item()

    for weight in optimizers:
        weight.register_post_accumulate_grad_hook(update)
    return step


@pytest.mark.parametrize("way", [by_hand, within_the_backward_pass])
def test_updates_without_a_step_after_the_backward_pass(tmp_path, way):
    model = mlp(nn.BatchNorm1d(16))
    oracle, step = Oracle(model), way(model)
    oracle.backward(classify(oracle.model))
    torch.optim.SGD(oracle.model.parameters(), 0.1).step()
    with attach(model, tmp_path, every=2) as lens:
        losses = [step(), step()]
        lens.log(val_loss=1.0)
        losses.append(step())
    run = oracle.check(tmp_path)
    assert (run.steps, list(run.curve("val_loss")[0])) == ([0, 2], [1])
    assert run.curve("loss")[1] == pytest.approx(losses)


def test_two_optimizers_make_one_step(tmp_path):
    def rounds(pair, count, seen=lambda *_: None):
        optimizers = {name: torch.optim.SGD(one.parameters(), 0.1) for name, one in pair.items()}
        for _ in range(count):
            fake = pair.maker(X)
            for name, loss_of in (
                ("critic", lambda f: pair.critic(f.detach()).mean() - pair.critic(X + 1).mean()),
                ("maker", lambda f: -pair.critic(f).mean()),
            ):
                optimizers[name].zero_grad()
                (loss := loss_of(fake)).backward()
                seen(name, loss.item(), array(pair[name][0].weight.grad))
                optimizers[name].step()

    def gan():
        torch.manual_seed(0)
        critic = nn.Sequential(nn.Linear(6, 4), nn.Tanh(), nn.Linear(4, 1))
        return nn.ModuleDict({"maker": nn.Sequential(nn.Linear(6, 6)), "critic": critic})

    wanted = []
    rounds(gan(), 3, lambda *seen: wanted.append(seen))
    with attach(pair := gan(), tmp_path):
        rounds(pair, 3)
    run = ll.read(tmp_path)
    assert run.steps == [0, 1, 2]
    for at, (name, loss, gradient) in enumerate(wanted):
        assert run.metrics(at // 2)["loss_1" if at % 2 else "loss"] == pytest.approx(loss)
        check_stats(run.stats(f"{name}/0/weight", "weight_gradient", at // 2), gradient)
        check_stats(run.stats(f"{name}/0/weight", "update", at // 2), -0.1 * gradient, 1e-4)
    assert not [name for name in run.names("weight_gradient") if "#" in name]


def test_activations_that_are_functions_and_the_graph_through_a_skip(tmp_path):
    def forward(m, x):
        hidden = F.relu(m.a(x))
        inner = ll.tap("doubled", 2 * m.b(hidden))
        return F.log_softmax(m.c(torch.cat([hidden, torch.tanh(inner)], 1)), 1)

    model = Net(forward, a=nn.Linear(6, 8), b=nn.Linear(8, 8), c=nn.Linear(16, 3))
    hidden = F.relu(model.a(X))
    inner = torch.tanh(2 * model.b(hidden))
    loss = F.cross_entropy(model.c(torch.cat([hidden, inner], 1)), Y)
    gradients = torch.autograd.grad(loss, [hidden, inner])
    run = compare_one_step(model, lambda m: F.nll_loss(m(X), Y), tmp_path)
    for name, values, gradient in zip(("relu", "tanh"), (hidden, inner), gradients, strict=True):
        check_stats(run.stats(name, "activation", 0), array(values))
        check_stats(run.stats(name, "activation_gradient", 0), array(gradient))
    chain = ["input", "a", "relu", "b", "doubled", "tanh", "c", "log_softmax", "loss"]
    assert {*run.graph().edges} == {*itertools.pairwise(chain), ("relu", "c")}


def test_gradients_from_autograd_grad_and_a_penalty(tmp_path):
    def loss_of(m):
        x = X.clone().requires_grad_()
        outputs = m(x)
        (slope,) = torch.autograd.grad(outputs.sum(), x, create_graph=True)
        return F.cross_entropy(outputs, Y) + slope.square().mean()

    model = nn.Sequential(nn.Linear(6, 8), nn.Tanh(), nn.Linear(8, 3))
    weights = list(model.parameters())
    wanted = torch.autograd.grad(loss := loss_of(model), weights)
    optimizer = torch.optim.SGD(weights, 0.1)
    with attach(model, tmp_path):
        for weight, gradient in zip(
            weights, torch.autograd.grad(loss_of(model), weights), strict=True
        ):
            weight.grad = gradient
        optimizer.step()
    run = ll.read(tmp_path)
    assert run.curve("loss")[1] == pytest.approx([loss.item()])
    check_stats(run.stats("0/weight", "weight_gradient", 0), array(wanted[0]))


@pytest.mark.parametrize("function", [torch.autograd.grad, torch.autograd.backward])
def test_autograd_under_a_name_of_the_users(tmp_path, function):
    model = nn.Sequential(nn.Linear(6, 8), nn.Tanh(), nn.Linear(8, 3))
    weights, losses = list(model.parameters()), []
    optimizer = torch.optim.SGD(weights, 0.1)
    with attach(model, tmp_path, every=2):
        for _ in range(3):
            optimizer.zero_grad()
            loss = F.cross_entropy(logits := model(X), Y)
            for weight, gradient in zip(
                weights, function(loss, inputs=weights) or (), strict=False
            ):
                weight.grad = gradient
            optimizer.step()
            losses.append(loss.item())
    run = ll.read(tmp_path)
    assert run.curve("loss")[1] == pytest.approx(losses)
    by_hand = (logits.softmax(1) - F.one_hot(Y, 3)) / len(Y)
    check_stats(run.stats("2", "activation_gradient", 2), array(by_hand))
    check_stats(run.stats("2/bias", "weight_gradient", 2), array(by_hand.sum(0)))


def test_a_model_that_is_one_layer(tmp_path):
    model = nn.Linear(6, 3)
    wanted = array(model(X))
    run = compare_one_step(model, classify, tmp_path)
    check_stats(run.stats("output", "activation", 0), wanted)
