"""The callbacks, with the real Lightning and Transformers."""

import math
import os
import pickle

import pytest
import torch
from torch import nn
from torch.nn import functional as F
from torch.utils.data import DataLoader

import tb_layerlens as ll
from tb_layerlens.reading.run import data_of
from tests.pytorch.oracle import Oracle
from tests.pytorch.small_models import batches, mlp, same_state

os.environ["HF_HUB_OFFLINE"] = "1"
lightning = pytest.importorskip("lightning")
transformers = pytest.importorskip("transformers")


class Classifier(lightning.LightningModule):
    def __init__(self, rate=0.01):
        super().__init__()
        self.save_hyperparameters()
        self.net, self.losses = mlp(), []

    def training_step(self, batch, index):
        loss = F.cross_entropy(self.net(batch[0]), batch[1])
        self.log("loss", loss)
        self.losses.append(loss.item())
        return loss

    def validation_step(self, batch, index):
        outputs = self.net(batch[0])
        self.log("val/loss", F.cross_entropy(outputs, batch[1]))
        self.log("accuracy", (outputs.argmax(1) == batch[1]).float().mean())

    def configure_optimizers(self):
        return torch.optim.Adam(self.parameters(), self.hparams.rate)


def fit(module, callbacks, data=None, path=None, **settings):
    quiet = dict.fromkeys(
        ("logger", "enable_checkpointing", "enable_progress_bar", "enable_model_summary"), False
    )
    trainer = lightning.Trainer(accelerator="cpu", callbacks=callbacks, **quiet, **settings)
    loaders = [DataLoader(one, batch_size=None) for one in (data or batches(4), batches(1))]
    trainer.fit(module, *loaders[: 1 + isinstance(module, Classifier)], ckpt_path=path)
    return trainer


def test_lightning_with_accumulation_validation_and_resuming(tmp_path):
    settings = {"accumulate_grad_batches": 2, "gradient_clip_val": 0.01}
    plain, module, callback = (
        Classifier(),
        Classifier(),
        ll.LightningCallback(tmp_path, strict=True),
    )
    fit(plain, [], max_epochs=2, **settings)
    trainer = fit(module, [callback], max_epochs=2, **settings)
    assert same_state(plain, module)
    assert pickle.loads(pickle.dumps(callback)).findings == []
    trainer.save_checkpoint(saved := tmp_path / "last.ckpt")
    again, callback = Classifier(), ll.LightningCallback(tmp_path, strict=True)
    trainer = fit(again, [callback], path=saved, max_epochs=3, **settings)

    run, losses = ll.read(tmp_path), torch.tensor(module.losses + again.losses)
    assert run.steps == list(range(trainer.global_step)) == list(range(6))
    assert run.curve("loss")[1] == pytest.approx(losses.view(6, 2).mean(1).tolist())
    assert run.names("activation") == ["net/0", "net/1", "net/2", "net"]
    assert (run.stats("net/0", "activation", 5).count, run.metrics(5)["clipped"]) == (32 * 16, 1)
    assert run.curve("val_loss")[0].tolist() == list(data_of(run).validations) == [1, 3, 5]
    assert run.curve("val_accuracy")[1][-1] == pytest.approx(trainer.callback_metrics["accuracy"])
    assert run.hyperparameters["rate"] == 0.01


def test_lightning_logs_each_epoch_and_stops_on_a_finding(tmp_path):
    fit(Classifier(), [ll.LightningCallback(tmp_path / "a", every="epoch")], max_epochs=3)
    assert ll.read(tmp_path / "a").steps == [0, 4, 8]
    data = batches(9)
    data[5][0][0, 0] = math.nan
    callback = ll.LightningCallback(tmp_path / "b", every=100, stop_on="error")
    assert fit(Classifier(), [callback], data, max_epochs=3).global_step == 6
    assert (callback.findings[0].rule, callback.findings[0].step) == ("non_finite", 5)


def test_lightning_with_a_step_that_gives_none_at_a_nan(tmp_path):
    class Guarded(Classifier):
        def training_step(self, batch, index):
            loss = super().training_step(batch, index)
            return loss if loss.isfinite() else None

    data, callback = batches(9), ll.LightningCallback(tmp_path, every=100, strict=True)
    data[5][0][2, 0] = math.nan
    fit(Guarded(), [callback], data, max_epochs=2)
    (found,) = (one for one in callback.findings if one.rule == "non_finite")
    assert (found.severity, found.step) == ("warning", 5)
    assert "example 2" in found.message and "that batch and 1 more" in found.message


def test_lightning_counts_each_optimizers_step(tmp_path):
    class Pair(lightning.LightningModule):
        def __init__(self):
            super().__init__()
            self.a, self.b, self.automatic_optimization = nn.Linear(6, 6), nn.Linear(6, 1), False

        def training_step(self, batch, index):
            for sign, optimizer in zip((1, -1), self.optimizers(), strict=True):
                self.toggle_optimizer(optimizer)
                optimizer.zero_grad()
                self.manual_backward(sign * self.b(self.a(batch[0])).mean())
                optimizer.step()
                self.untoggle_optimizer(optimizer)

        def configure_optimizers(self):
            return [torch.optim.Adam(one.parameters()) for one in (self.b, self.a)]

    trainer = fit(Pair(), [ll.LightningCallback(tmp_path, every=1, strict=True)], max_epochs=1)
    run = ll.read(tmp_path)
    assert trainer.global_step == 8
    assert run.steps == run.curve("loss_1")[0].tolist() == [0, 2, 4, 6]
    assert len(run.names("weight_gradient")) == 4
    assert [one.reasons for one in data_of(run).starts.values()] == [("first",)]


def tiny_gpt():
    torch.manual_seed(0)
    sizes = {"vocab_size": 32, "n_positions": 8, "n_embd": 8, "n_layer": 2, "n_head": 2}
    config = transformers.GPT2Config(**sizes, bos_token_id=0, eos_token_id=0, use_cache=False)
    return transformers.GPT2LMHeadModel(config)


TOKENS = torch.arange(32 * 8).view(32, 8) * 3 % 32
TEXTS = [{"input_ids": one, "labels": one} for one in TOKENS]


def trainer_of(model, folder, callbacks, **settings):
    arguments = transformers.TrainingArguments(
        folder / "saved", per_device_train_batch_size=4, use_cpu=True, disable_tqdm=True,
        report_to="none", logging_steps=1, **settings,
    )  # fmt: skip
    return transformers.Trainer(model, arguments, None, TEXTS, TEXTS[:4], callbacks=callbacks)


def test_a_gpt_of_transformers_is_exact(tmp_path):
    model = tiny_gpt()
    oracle = Oracle(model, only_leaves=True)
    torch.manual_seed(1)
    oracle.backward(oracle.model(input_ids=TOKENS[:4], labels=TOKENS[:4]).loss)
    torch.optim.SGD(oracle.model.parameters(), 0.1).step()
    with ll.attach(model, tmp_path, strict=True, examples=8):
        torch.manual_seed(1)
        model(input_ids=TOKENS[:4], labels=TOKENS[:4]).loss.backward()
        torch.optim.SGD(model.parameters(), 0.1).step()
    run = oracle.check(tmp_path, rel=1e-4)
    assert run.names("input") == ["input_ids"]
    assert len(data_of(run).internals([0])[0].attention) == 2


def test_transformers_with_accumulation_evaluation_and_resuming(tmp_path):
    settings = {"gradient_accumulation_steps": 2, "eval_strategy": "steps", "eval_steps": 2}
    settings |= {"save_steps": 4, "max_steps": 6, "gradient_checkpointing": True}
    plain, model = tiny_gpt(), tiny_gpt()
    trainer_of(plain, tmp_path / "plain", [], **settings).train()
    callback = ll.TransformersCallback(tmp_path, strict=True)
    (trainer := trainer_of(model, tmp_path, [callback], **settings)).train()
    assert same_state(plain, model)
    run, history = ll.read(tmp_path), trainer.state.log_history

    def logged(name):
        return [one[name] for one in history if name in one]

    assert run.steps == list(range(6))
    assert run.curve("loss")[1] == pytest.approx(logged("loss"), abs=1e-4)
    assert run.curve("val_loss")[1] == pytest.approx(logged("eval_loss"))
    assert run.curve("learning_rate")[1] == pytest.approx(logged("learning_rate"))
    norms = [run.metrics(step)["gradient_norm"] for step in run.steps]
    assert norms == pytest.approx(logged("grad_norm"), rel=1e-4)
    assert run.stats("transformer/h/0/mlp/c_fc", "activation_gradient", 3).count == 8 * 8 * 32

    callback = ll.TransformersCallback(tmp_path / "resumed", strict=True)
    trainer = trainer_of(tiny_gpt(), tmp_path, [callback], **settings)
    trainer.train(resume_from_checkpoint=str(tmp_path / "saved" / "checkpoint-4"))
    assert ll.read(tmp_path / "resumed").steps == [4, 5]


def test_transformers_stops_on_a_finding(tmp_path):
    model = tiny_gpt()
    model.transformer.h[1].ln_2.eps = -1.0
    callback = ll.TransformersCallback(tmp_path, stop_on="error")
    (trainer := trainer_of(model, tmp_path, [callback], max_steps=8)).train()
    assert trainer.state.global_step == 1
    assert callback.findings[0].layer == "transformer/h/1/ln_2"
