"""The right values of a step, from hand-written hooks on a copy of the model, in float64 NumPy."""

import copy
from collections import Counter, defaultdict

import numpy as np
import pytest
import torch
from torch.nn.utils.rnn import PackedSequence

import tb_layerlens as ll


def attach(model, folder, **options):
    return ll.attach(model, folder, **{"every": 1, "strict": True, "examples": 1000, **options})


def array(tensor):
    return tensor.detach().to_dense().double().numpy(force=True).copy()


class Oracle:
    """Its copy hands on clones of the outputs, which so cannot be changed in place."""

    def __init__(self, model, only_leaves=False):
        self.model = copy.deepcopy(model)
        self.outputs = defaultdict(list)
        self.weights = self._weights()
        self.gradients = {}
        self._calls = Counter()
        for path, module in self.model.named_modules():
            if path and not (only_leaves and list(module.children())):
                module.register_forward_hook(self._hook(path.replace(".", "/")))

    def note(self, name, value):
        if isinstance(value, PackedSequence):
            return value._replace(data=self.note(name, value.data))
        if isinstance(value, dict):
            return {key: self.note(f"{name}:{key}", one) for key, one in value.items()}
        if isinstance(value, tuple):
            is_lone = sum(one is not None for one in value) == 1
            names = (name if is_lone else f"{name}:{at}" for at in range(len(value)))
            return tuple(map(self.note, names, value))
        if value is None:
            return None
        if value.requires_grad:
            value.retain_grad()
        self.outputs[name].append((array(value), value))
        return value.clone()

    def backward(self, loss):
        """Ends a micro-batch."""
        loss.backward()
        self._calls.clear()
        found = self.model.named_parameters()
        self.gradients = {
            k.replace(".", "/"): array(v.grad) for k, v in found if v.grad is not None
        }

    def expected(self):
        found = {}
        for name, own in self.outputs.items():
            found[name, "activation"] = [values for values, _ in own]
            if own[0][1].requires_grad and own[0][1].grad is not None:
                found[name, "activation_gradient"] = [array(one.grad) for _, one in own]
        after = self._weights()
        for name, before in self.weights.items():
            found[name, "weight"] = [before]
            found[name, "update"] = [after[name] - before]
        return found | {(name, "weight_gradient"): [g] for name, g in self.gradients.items()}

    def check(self, folder, step=0, rel=1e-5, kinds=None):
        run = ll.read(folder)
        expected = {k: v for k, v in self.expected().items() if not kinds or k[1] in kinds}
        assert expected
        for (name, kind), parts in expected.items():
            check_stats(run.stats(name, kind, step), np.concatenate(parts, None), rel, (name, kind))
            if kind.startswith("activation") and len(parts) == 1 and step in run.snapshot_steps:
                logged = run.tensor(name, kind, step).astype(np.float64)
                tolerance = rel * np.abs(parts[0]).max()
                np.testing.assert_allclose(logged, parts[0], atol=tolerance, err_msg=name)
        logged = set(run.names("weight_gradient"))
        assert logged == {name for name, kind in expected if kind == "weight_gradient"} or kinds
        return run

    def _weights(self):
        found = [*self.model.named_parameters(), *self.model.named_buffers()]
        return {k.replace(".", "/"): array(v) for k, v in found if v.is_floating_point()}

    def _hook(self, path):
        def hook(module, args, output):
            self._calls[path] += 1
            count = self._calls[path]
            return self.note(path if count == 1 else f"{path}#{count}", output)

        return hook


def check_stats(stats, values, rel=1e-5, about=""):
    tolerance = rel * np.abs(values).max()
    assert (stats.count, stats.nan, stats.inf) == (values.size, 0, 0), about
    assert [stats.min, stats.max, stats.mean, stats.std] == pytest.approx(
        [values.min(), values.max(), values.mean(), values.std()], abs=tolerance
    ), about


def compare_one_step(model, loss_of, folder, make_optimizer=None, **options):
    """`loss_of` takes the model. Gives the run, once it and the trained weights are checked."""
    make_optimizer = make_optimizer or (lambda weights: torch.optim.SGD(weights, 0.1))
    oracle = Oracle(model)
    torch.manual_seed(1)
    wanted = loss_of(oracle.model)
    oracle.backward(wanted)
    make_optimizer(oracle.model.parameters()).step()
    optimizer = make_optimizer(model.parameters())
    with attach(model, folder, **options):
        torch.manual_seed(1)
        loss_of(model).backward()
        optimizer.step()
    run = oracle.check(folder)
    assert run.curve("loss")[1] == pytest.approx([wanted.item()])
    return run
