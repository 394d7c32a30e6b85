"""Small, fresh copies of well-known architectures train unchanged, and raise no alarm."""

import pytest
import torch

import tb_layerlens as ll
from tests.pytorch.small_models import same_state

hf = pytest.importorskip("transformers")

SMALL = {
    "vocab_size": 100,
    "hidden_size": 32,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "intermediate_size": 64,
}


def text():
    return {"input_ids": torch.randint(5, 100, (4, 12))}


def images():
    return {"pixel_values": torch.randn(4, 3, 32, 32)}


class Adapted(torch.nn.Module):
    """As PEFT's wrappers, it goes past `__call__`, and so seems to take the labels itself."""

    def __init__(self, model):
        super().__init__()
        self.model = model

    def forward(self, **arguments):
        return self.model.forward(**arguments)


def bert():
    model = hf.BertForSequenceClassification(hf.BertConfig(**SMALL, num_labels=3))
    return model, text, {"labels": torch.arange(4) % 3}


def convnext():
    config = hf.ConvNextConfig(hidden_sizes=[8] * 4, depths=[1] * 4, num_labels=3)
    return hf.ConvNextForImageClassification(config), images, {"labels": torch.arange(4) % 3}


def clip():
    config = hf.CLIPConfig(text_config=SMALL, vision_config=SMALL | {"image_size": 32})
    return hf.CLIPModel(config), lambda: text() | images(), {"return_loss": True}


def adapted_llama():
    model = Adapted(Adapted(hf.LlamaForCausalLM(hf.LlamaConfig(**SMALL)).bfloat16()))
    return model, text, {"labels": text()["input_ids"]}


def gpt2_with_its_tokens_as_labels():
    config = hf.GPT2Config(n_embd=32, n_layer=1, n_head=2, vocab_size=SMALL["vocab_size"])
    tokens = text()["input_ids"]
    return hf.GPT2LMHeadModel(config), lambda: {"input_ids": tokens}, {"labels": tokens}


def trained(architecture, folder=None):
    torch.manual_seed(0)
    model, inputs, rest = architecture()
    optimizer = torch.optim.AdamW(model.parameters(), 1e-3)
    lens = folder and ll.attach(model, folder, strict=True)
    for _ in range(6):
        model(**inputs(), **rest).loss.backward()
        optimizer.step()
        optimizer.zero_grad()
    if lens:
        lens.close()
    return model, list(inputs())


@pytest.mark.parametrize(
    "architecture", [bert, convnext, clip, adapted_llama, gpt2_with_its_tokens_as_labels]
)
def test_it(architecture, tmp_path):
    (plain, inputs), (model, _) = trained(architecture), trained(architecture, tmp_path)
    assert same_state(plain, model)
    run = ll.read(tmp_path)
    assert sorted(run.names("input")) == sorted(inputs)
    assert len(run.names("weight_gradient")) == len(list(model.parameters()))
    assert list(ll.diagnose(run)) == []
