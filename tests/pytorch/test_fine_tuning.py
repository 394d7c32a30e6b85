"""A trained base under a new head, whose bias starts at zero as in Hugging Face's models."""

import copy
from types import SimpleNamespace

import pytest
import torch
from torch import nn

import tb_layerlens as ll
from benchmarks.findings import data
from benchmarks.findings.pytorch.training import Trainer
from tests.pytorch.test_large_models import Params4bit

pytestmark = pytest.mark.slow

TASK, WIDTH = data.rows(), 64


class Encoder(nn.Module):
    def __init__(self):
        super().__init__()
        self.embed, self.places = nn.Linear(8, WIDTH), nn.Parameter(torch.randn(8, WIDTH))
        self.blocks = nn.ModuleList(
            nn.TransformerEncoderLayer(WIDTH, 4, WIDTH, activation="gelu", batch_first=True)
            for _ in range(4)
        )
        self.pooler = nn.Sequential(nn.Linear(WIDTH, WIDTH), nn.Tanh())

    def forward(self, x):
        x = self.embed(x) + self.places
        for block in self.blocks:
            x = block(x)
        return x.mean(1), self.pooler(x[:, 0])


class Classifier(nn.Module):
    def __init__(self, base, pick=lambda outputs: outputs[1]):
        super().__init__()
        self.base, self.head, self.pick = base, nn.Linear(WIDTH, 10), pick
        nn.init.zeros_(self.head.bias)

    def forward(self, x):
        return self.head(self.pick(self.base(x)))


@pytest.fixture(scope="module")
def trained():
    torch.manual_seed(0)
    torch.set_num_threads(1)
    model = Classifier(Encoder())
    assert Trainer("", 1).fit(TASK, model, steps=300, logged=False) > 0.8
    return model


@pytest.fixture
def base(trained):
    return copy.deepcopy(trained.base)


@pytest.fixture
def tune(tmp_path):
    def tune(model, rate=3e-4, weights=None, task=TASK, **options):
        optimizer = torch.optim.Adam((weights or model).parameters(), rate)
        skill = Trainer(str(tmp_path), 0).fit(task, model, optimizer, steps=80, **options)
        return skill, ll.diagnose(tmp_path)

    return tune


def gist(findings):
    return [(one.severity, one.rule) for one in findings]


def test_a_usual_rate_gets_no_finding(base, tune):
    skill, found = tune(Classifier(base))
    assert skill > 0.8
    assert found == []


def test_a_rate_that_wipes_out_the_features_is_the_one_cause(base, tune, capsys):
    skill, found = tune(Classifier(base), rate=0.03)
    assert skill < 0.1
    assert gist(found) == [("warning", "update_too_large")]
    assert found[0].layer.startswith("base/")
    assert "too large for a trained model" in found[0].message
    assert "Lower the learning rate (it was 0.03)" in found[0].advice
    assert capsys.readouterr().out.count("Lower the learning rate") == 1


def test_a_new_heads_large_steps_do_not_hide_the_harm_to_the_base(base, tmp_path):
    model = Classifier(base)
    groups = [{"params": base.parameters()}, {"params": model.head.parameters(), "lr": 0.5}]
    Trainer(str(tmp_path), 0).fit(TASK, model, torch.optim.Adam(groups, 0.03), steps=80)
    found = ll.diagnose(tmp_path)
    assert gist(found) == [("warning", "update_too_large")]
    assert found[0].layer.startswith("base/")
    assert "Start again from the trained weights" in found[0].advice


def test_a_trained_head_shows_the_harm_in_its_loss(trained, tune):
    skill, found = tune(copy.deepcopy(trained), rate=0.015)
    assert skill < 0.5
    assert gist(found)[0] == ("warning", "update_too_large")


def test_labels_that_belong_to_no_input_blame_neither_the_rate_nor_the_layers(base, tune):
    def mix_up(step, inputs, targets):
        targets.random_(10)

    _, found = tune(Classifier(base), rate=1e-4, before=mix_up)
    assert gist(found) == [("warning", "no_progress")]
    assert "each target belongs to its input" in found[0].advice
    assert "tenfold" not in found[0].advice


def test_parts_that_the_task_does_not_use_are_one_note(base, tune):
    base.mask_token, base.decoder = nn.Parameter(torch.zeros(WIDTH)), nn.Linear(WIDTH, 3)
    skill, found = tune(Classifier(base, lambda outputs: outputs[0]), rate=1e-3)
    assert skill > 0.8
    assert gist(found) == [("note", "no_gradient")]
    assert all(one in found[0].message for one in ("mask_token", "pooler/0/bias", "decoder/bias"))


@pytest.mark.parametrize(
    "cut", [torch.detach, lambda one: torch.tensor(one.tolist())], ids=["detach", "list"]
)
def test_a_base_that_is_cut_off_is_still_a_warning(base, tune, cut):
    _, found = tune(Classifier(base, lambda outputs: cut(outputs[1])), rate=1e-2)
    assert ("warning", "no_gradient") in gist(found)


def test_a_new_model_with_a_part_that_nothing_uses_is_still_a_warning(tune):
    _, found = tune(Classifier(Encoder(), lambda outputs: outputs[0]), rate=1e-3)
    assert (found[0].severity, found[0].rule) == ("warning", "no_gradient")
    assert found[0].layer == "base/pooler/0"


def test_only_the_head_in_the_optimizer_is_a_note(base, tune):
    model = Classifier(base)
    assert gist(tune(model, 1e-2, model.head)[1]) == [("note", "not_optimized")]


def test_eval_mode_from_the_start_is_a_note(base, tune):
    assert gist(tune(Classifier(base).eval())[1]) == [("note", "eval_mode")]


def test_sharp_heads_and_saturated_units_that_it_came_with_are_left_alone(base, tune):
    with torch.no_grad():
        base.blocks[3].self_attn.in_proj_weight[: 2 * WIDTH] *= 30
        base.pooler[0].weight *= 30
    skill, found = tune(Classifier(base), rate=1e-3)
    assert skill > 0.5
    assert found == []


def test_a_block_that_the_first_steps_leave_out_raises_no_alarm(tmp_path, capsys):
    class Skipping(nn.Sequential):
        calls = 0

        def forward(self, x):
            self.calls += 1
            return super().forward(x) if self.calls > 20 else x

    model = nn.Sequential(nn.Linear(64, 32), Skipping(nn.Linear(32, 32)), nn.Linear(32, 10))
    optimizer, task = torch.optim.Adam(model.parameters(), 1e-2), data.digits()
    with ll.attach(model, tmp_path, stop_on="warning") as lens:
        Trainer("", 0).fit(task, model, optimizer, steps=60, logged=False)
    assert not lens.should_stop
    assert "no gradient reaches" not in capsys.readouterr().out


class Adapted(nn.Module):
    def __init__(self, frozen):
        super().__init__()
        self.frozen = frozen
        self.down, self.up = nn.Linear(WIDTH, 4, bias=False), nn.Linear(4, WIDTH, bias=False)
        nn.init.zeros_(self.up.weight)

    def forward(self, x):
        return self.frozen(x) + 4 * self.up(self.down(x))


@pytest.mark.parametrize(("rate", "is_quantized"), [(3e-3, False), (0.1, False), (0.05, True)])
def test_adapters_stand_a_higher_rate(base, tune, rate, is_quantized):
    base.requires_grad_(False)
    for weight in base.blocks.parameters() if is_quantized else ():
        if weight.ndim == 2:
            weight.__class__, weight.quant_state = Params4bit, SimpleNamespace(shape=weight.shape)
    base.blocks = nn.ModuleList(map(Adapted, base.blocks))
    skill, found = tune(Classifier(base), rate)
    if rate < 0.01:
        assert skill > 0.8
        assert found == []
    else:
        assert skill < 0.2
        assert gist(found)[0] == ("warning", "update_too_large")
        assert "under 0.01 of their size" in found[0].advice


class AdamWithCopies(torch.optim.Adam):
    def __init__(self, weights, rate):
        super().__init__(weights := list(weights), rate)
        self.pairs = [(one, one.detach().float()) for one in weights]

    def step(self):
        for weight, copied in self.pairs:
            weight.data, weight.grad = copied, weight.grad.float()
        super().step()
        for weight, copied in self.pairs:
            weight.grad, weight.data = None, copied.bfloat16()


@pytest.mark.parametrize("kind", [torch.optim.Adam, AdamWithCopies])
def test_small_steps_are_lost_in_bfloat16_unless_they_add_up_in_copies(base, tmp_path, kind):
    model = Classifier(base).bfloat16()
    model.register_forward_pre_hook(lambda _, inputs: inputs[0].bfloat16())
    model.register_forward_hook(lambda *call: call[2].float())
    Trainer(str(tmp_path), 0).fit(TASK, model, kind(model.parameters(), 2e-5), steps=60)
    is_told = any("bfloat16" in one.message for one in ll.diagnose(tmp_path))
    assert is_told == (kind is torch.optim.Adam)


def test_an_easy_first_batch_makes_no_spike(trained, tune):
    def spoil_some(step, inputs, targets):
        targets[: (0, 1, 7, 3, 12, 1, 6)[step % 7] + (step > 0)] = 0

    assert "loss_spike" not in [
        one.rule for one in tune(copy.deepcopy(trained), 1e-4, before=spoil_some)[1]
    ]
