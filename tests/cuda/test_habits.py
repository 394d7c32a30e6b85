"""What people do only on a GPU trains as it does alone, and is logged."""

import contextlib
import copy

import pytest
import torch
from torch import distributed, nn
from torch.distributed import fsdp
from torch.nn import functional as F

import tb_layerlens as ll
from tests.cuda.device import DEVICE, needs_gpu
from tests.pytorch.oracle import attach, compare_one_step
from tests.pytorch.small_models import Net, same_state, train

pytestmark = needs_gpu
STEPS = 6


def wide():
    """All but its logits and biases are too large to cross whole."""
    return nn.Sequential(nn.Linear(300, 400), nn.GELU(), nn.Dropout(), nn.Linear(400, 4)).to(DEVICE)


def batches():
    return [(x, x[:, :4].argmax(1)) for x in torch.randn(STEPS, 256, 300, device=DEVICE)]


def adam(model, **settings):
    return torch.optim.AdamW(model.parameters(), **{"lr": 1e-4, **settings})


def within(scope):
    def loop(model, data):
        torch.cuda.synchronize()
        with scope():
            return train(model, adam(model), data)

    return loop


@contextlib.contextmanager
def process_group():
    distributed.init_process_group(store=distributed.HashStore(), rank=0, world_size=1)
    try:
        yield
    finally:
        distributed.destroy_process_group()


def with_ddp(model, data):
    with process_group():
        return train(nn.parallel.DistributedDataParallel(model), adam(model), data)


def with_fsdp(model, data):
    with process_group():
        losses = train(fsdp.fully_shard(model), adam(model), data)
        for layer in model[0], model[-1]:
            for name, weight in list(layer.named_parameters()):
                layer.register_parameter(name, nn.Parameter(weight.full_tensor()))
        return losses


def with_graphed_layers(model, data):
    torch.cuda.make_graphed_callables(model[0], (data[0][0].clone(),))
    return train(model, adam(model), data)


def with_a_graph_of_the_step(model, data):
    optimizer, graph = adam(model, capturable=True), torch.cuda.CUDAGraph()
    torch.cuda.synchronize()
    with torch.cuda.stream(torch.cuda.Stream()):
        losses = train(model, optimizer, data[:3])
    optimizer.zero_grad()
    with torch.cuda.graph(graph):
        F.cross_entropy(model(data[0][0]), data[0][1]).backward()
        optimizer.step()
    for _ in range(3):
        graph.replay()
    return losses


def with_the_head_on_the_host(model, data):
    model[-1].cpu().register_forward_pre_hook(lambda _, given: given[0].cpu())
    return train(model, adam(model), [(x, y.cpu()) for x, y in data])


LOOPS = {
    "a stream of its own": within(lambda: torch.cuda.stream(torch.cuda.Stream())),
    "a default device": within(lambda: torch.device(DEVICE)),
    "activations on the host": within(lambda: torch.autograd.graph.save_on_cpu(pin_memory=True)),
    "a rate on the device": lambda model, data: train(
        model, adam(model, lr=torch.tensor(1e-4, device=DEVICE), fused=True), data
    ),
    "DataParallel": lambda model, data: train(nn.DataParallel(model, [0]), adam(model), data),
    "DistributedDataParallel": with_ddp,
    "FSDP2": with_fsdp,
    "graphed layers": with_graphed_layers,
    "the head on the host": with_the_head_on_the_host,
}


def compare(loop, folder, **options):
    plain, data = wide(), batches()
    model = copy.deepcopy(plain)
    torch.manual_seed(1)
    losses = loop(plain, data)
    torch.manual_seed(1)
    with attach(model, folder, examples=2, **options):
        assert loop(model, data) == losses
    assert same_state(plain, model)
    run = ll.read(folder)
    assert run.curve("loss")[1] == pytest.approx(losses)
    assert run.stats("0/weight", "update", 2).std > 0
    return run


@pytest.mark.parametrize("name", LOOPS)
def test_loops(tmp_path, name):
    run = compare(LOOPS[name], tmp_path)
    assert run.stats("1", "activation_gradient", 2).count == 256 * 400


def test_a_graph_of_the_whole_step(tmp_path):
    with pytest.warns(ll.LayerLensWarning, match="could not follow a CUDA graph"):
        compare(with_a_graph_of_the_step, tmp_path, strict=False)


@pytest.mark.parametrize("mode", ["default", "reduce-overhead"])
def test_a_compiled_model(tmp_path, mode):
    def loop(model, data):
        return train(torch.compile(model, mode=mode), adam(model), data)

    assert compare(loop, tmp_path).stats("0/weight", "weight_gradient", 5).std > 0


MODELS = {
    "cuDNN's LSTM": lambda: Net(lambda m, x: m.rnn(x)[0], rnn=nn.LSTM(128, 160, batch_first=True)),
    "fused attention": lambda: Net(
        lambda m, x: m.attention(x, x, x, need_weights=False)[0],
        attention=nn.MultiheadAttention(128, 4, batch_first=True),
    ),
}


@pytest.mark.parametrize("name", MODELS)
def test_fused_layers_are_exact(tmp_path, name):
    model, x = MODELS[name]().to(DEVICE), torch.randn(16, 64, 128, device=DEVICE)
    with torch.backends.cudnn.flags(enabled=True, allow_tf32=False):
        compare_one_step(model, lambda own: own(x).square().sum(-1).mean(), tmp_path)


def test_a_compiled_flex_attention_within_an_eager_model(tmp_path):
    from torch.nn.attention.flex_attention import flex_attention

    def forward(m, x):
        heads = m.qkv(x).unflatten(-1, (3, 2, 64)).permute(2, 0, 3, 1, 4)
        return m.out(attend(*heads).transpose(1, 2).flatten(2))

    attend, x = torch.compile(flex_attention), torch.randn(8, 128, 128, device=DEVICE)
    model = Net(forward, qkv=nn.Linear(128, 384), out=nn.Linear(128, 4)).to(DEVICE)
    compare_one_step(model, lambda own: own(x).square().mean(), tmp_path)


@pytest.mark.parametrize("precision", ["fp16", "bf16"])
def test_the_trainer_of_transformers(tmp_path, precision):
    import transformers

    def trained(*callbacks):
        torch.manual_seed(0)
        sizes = {"vocab_size": 512, "n_positions": 64, "n_embd": 160, "n_layer": 2, "n_head": 2}
        config = transformers.GPT2Config(**sizes, attn_implementation="eager", use_cache=False)
        texts = [{"input_ids": one, "labels": one} for one in torch.randint(512, (96, 64))]
        arguments = transformers.TrainingArguments(
            tmp_path / "saved", max_steps=STEPS, gradient_accumulation_steps=2, logging_steps=1,
            report_to="none", save_strategy="no", disable_tqdm=True, **{precision: True},
        )  # fmt: skip
        model = transformers.GPT2LMHeadModel(config)
        trainer = transformers.Trainer(model, arguments, None, texts, callbacks=[*callbacks])
        trainer.train()
        return trainer

    plain, trainer = trained(), trained(ll.TransformersCallback(tmp_path / "logs", strict=True))
    run, history = ll.read(tmp_path / "logs"), plain.state.log_history[:STEPS]
    assert same_state(plain.model, trainer.model)
    for name, theirs in ("loss", "loss"), ("gradient_norm", "grad_norm"):
        assert run.curve(name)[1] == pytest.approx([one[theirs] for one in history], rel=1e-3)


def test_lightning_in_half_precision(tmp_path):
    import lightning

    class Classifier(lightning.LightningModule):
        def __init__(self):
            super().__init__()
            torch.manual_seed(0)
            self.net, self.losses = wide(), []

        def training_step(self, batch, index):
            loss = F.cross_entropy(self.net(batch[0]), batch[1])
            self.losses.append(loss.item())
            return loss

        def configure_optimizers(self):
            return adam(self)

    def trained(*callbacks):
        module, quiet = Classifier(), {"logger": False, "enable_checkpointing": False}
        settings = {"precision": "16-mixed", "devices": 1, "max_epochs": 1, **quiet}
        loader = torch.utils.data.DataLoader(batches(), batch_size=None)
        lightning.Trainer(callbacks=[*callbacks], **settings).fit(module, loader)
        return module

    plain, module = trained(), trained(ll.LightningCallback(tmp_path, strict=True))
    assert same_state(plain, module)
    assert ll.read(tmp_path).curve("loss")[1] == pytest.approx(plain.losses)
