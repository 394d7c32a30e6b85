"""A whole back end in NumPy: dense layers in a chain, plain SGD, and a backward pass by hand."""

from dataclasses import dataclass, field
from itertools import pairwise

import numpy as np

from tb_layerlens.capture.naming import Names
from tb_layerlens.capture.observed import (
    Argument,
    Call,
    Loss,
    ObservedStep,
    Outline,
    Port,
    Slot,
    Tensor,
    WeightGradient,
)
from tb_layerlens.capture.protocols import OwnWeight, TensorType
from tb_layerlens.capture.recorder import Recorder
from tb_layerlens.records.facts import Axes, LayerRole, WeightFacts, WeightRole
from tb_layerlens.records.sharing import Sharing
from tb_layerlens.records.structure import Layer

# Each function, and its slope as a function of its output.
FUNCTIONS = {
    "linear": (lambda z: z, lambda out: 1),
    "tanh": (np.tanh, lambda out: 1 - out**2),
    "relu": (lambda z: np.maximum(z, 0), lambda out: out > 0),
    "exp": (np.exp, lambda out: out),
    "root": (lambda z: np.sqrt(np.abs(z)), lambda out: 0.5 / out),
}


@dataclass(eq=False)
class Variable:
    value: np.ndarray


@dataclass(eq=False)
class Dense:
    name: str
    function: str
    kernel: Variable
    bias: Variable


@dataclass(eq=False)
class Network:
    """It trains on the mean squared error. `listener` hears of each step's tensors."""

    layers: list
    rate: float = 0.05
    steps: int = 0
    constants: dict = field(default_factory=dict)
    listener: object = None

    @property
    def variables(self):
        return [one for layer in self.layers for one in (layer.kernel, layer.bias)]

    @np.errstate(all="ignore")
    def train_step(self, x, y):
        outputs = [x]
        for layer in self.layers:
            z = outputs[-1] @ layer.kernel.value + layer.bias.value
            outputs.append(FUNCTIONS[layer.function][0](z))
        loss = np.mean((outputs[-1] - y) ** 2)
        at_outputs, at_variables = [2 * (outputs[-1] - y) / y.size], []
        for layer, (given, output) in zip(
            self.layers[::-1], [*pairwise(outputs)][::-1], strict=True
        ):
            at_z = at_outputs[0] * FUNCTIONS[layer.function][1](output)
            at_variables[:0] = given.T @ at_z, at_z.sum(0)
            at_outputs.insert(0, at_z @ layer.kernel.value.T)
        if self.listener:
            self.listener(x, y, loss, outputs, at_outputs, at_variables)
        for variable, gradient in zip(self.variables, at_variables, strict=True):
            variable.value = variable.value - self.rate * gradient
        self.steps += 1
        return float(loss)


class NumpyArrays:
    """No array is ever changed in place, so none needs a copy."""

    has_devices = False

    def describe(self, tensor):
        array = getattr(tensor, "value", tensor)
        return TensorType(array.shape, array.dtype.name, True)

    def read(self, variables, copy=True):
        return [variable.value for variable in variables]

    def copies(self, tensors):
        return list(tensors)

    def to_numpy(self, tensor):
        return np.asarray(tensor)

    def all_finite(self, tensors, may_be_infinite):
        return not any((np.isnan(x) if may_be_infinite else ~np.isfinite(x)).any() for x in tensors)


class NumpyTree:
    def children(self, layer):
        return getattr(layer, "layers", ())

    def name(self, layer):
        return layer.name

    def describe(self, layer):
        return Layer("", "Dense", role=LayerRole.LINEAR, function=layer.function)

    def weights(self, layer):
        if isinstance(layer, Network):
            return [OwnWeight(name, one, is_state=True) for name, one in layer.constants.items()]
        facts = WeightFacts.of_matrix(layer.kernel.value.shape, ("input", "output"))
        return [
            OwnWeight("kernel", layer.kernel, facts=facts),
            OwnWeight("bias", layer.bias, facts=WeightFacts(WeightRole.BIAS)),
        ]

    def loops(self, layer):
        return False

    def framework(self, has_layers):
        return "numpy"


class NumpyHistory:
    """The network's state once, and each step's batch and rate since."""

    is_full = False

    def __init__(self, network):
        self.network = network
        self.replays = 0
        self.give_up("the watch is off")

    @property
    def steps(self):
        return len(self.batches)

    def restart(self):
        self.obstacle, self.batches, self.state = "", [], self.save()

    def restart_later(self):
        pass

    def give_up(self, obstacle):
        self.obstacle, self.batches = obstacle, []

    def save(self):
        network = self.network
        return network.steps, network.rate, [one.value for one in network.variables]

    def restore(self, state):
        self.network.steps, self.network.rate, values = state
        for variable, value in zip(self.network.variables, values, strict=True):
            variable.value = value

    def replay(self, log_from, thoroughly=False):
        now, observer = self.save(), NumpyObserver(self.network)
        self.replays += 1
        try:
            self.restore(self.state)
            for index, (x, y, rate) in enumerate(self.batches):
                self.network.rate = rate
                observer.begin(index >= log_from)
                yield observer.end(self.network.train_step(x, y))
        finally:
            observer.cancel()
            self.restore(now)


class NumpyObserver:
    worker, workers, sharing = 0, 1, Sharing()

    def __init__(self, network):
        self.network = network
        self.history = NumpyHistory(network)
        self.failures = []

    def begin(self, logged, snapshot=True):
        self.is_logged, self.network.listener = logged, self.hear

    def hear(self, x, y, loss, outputs, at_outputs, at_variables):
        network, tensors = self.network, []
        if not self.history.obstacle:
            self.history.batches.append((x, y, network.rate))
        trained = frozenset(map(id, network.variables))
        self.step = ObservedStep([float(loss)], network.rate, trained, lambda: [("x", x), ("y", y)])
        if not self.is_logged:
            return

        def slot(array):
            tensors.append(array)
            return Slot(len(tensors) - 1)

        def call(at, layer):
            given, output = outputs[at : at + 2]
            seen = (Tensor(slot(one), one.dtype.name) for one in (output, at_outputs[at + 1]))
            return Call(
                layer,
                network,
                (Port("", given.shape),),
                (Port("", output.shape, Axes(), *seen, unit_axis=-1),),
                inputs_finite=slot(np.isfinite(given).all()),
                backward_finite=slot(np.isfinite(at_outputs[at]).all()),
            )

        events = [call(at, layer) for at, layer in enumerate(network.layers)]
        gradients = map(WeightGradient, network.variables, map(slot, at_variables))
        events.append(Loss((slot(loss),), tuple(gradients)))
        feeds = {at: [(at - 1 if at else Argument(0, "x"), 0)] for at in range(len(events))}
        feeds[len(events) - 1].append((Argument(1, "y"), 0))
        variables = [*network.variables, *network.constants.values()]
        self.step.outline, self.step.tensors = Outline(events, lambda: feeds), tensors
        self.step.weights_before = {id(one): one.value for one in variables}
        self.step.counts_before = self.counts()

    def end(self, result):
        self.cancel()
        return self.step

    def cancel(self):
        self.network.listener = None

    def counts(self):
        return {"sgd": self.network.steps}

    def loss_scale(self):
        return None

    def leave_out(self, variables):
        pass

    def take_graphs(self, name_of):
        return ()


class Loop:
    def __init__(self, network, options):
        self.subject, names = network, Names(NumpyTree(), network)
        self.recorder = Recorder(names, NumpyArrays(), NumpyObserver(network), options)

    def before_call(self, args, kwargs):
        return ""

    def run(self, session, args, kwargs):
        return session.run(lambda: self.subject.train_step(*args, **kwargs))
