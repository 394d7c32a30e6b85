"""The logged steps that a NaN or an infinity spoilt, for runs whose watch recorded no origin."""

import bisect
import math
from dataclasses import dataclass, field

import numpy as np

from tb_layerlens.findings.accumulation import adding_steps, first_added
from tb_layerlens.findings.arrays import flagged
from tb_layerlens.findings.origins import Faults, Locator, unseen_sums
from tb_layerlens.reading.data import RunData
from tb_layerlens.records import origin as stages
from tb_layerlens.records.curves import is_loss
from tb_layerlens.records.measurement import HIDDEN_PASS, Array, Flag
from tb_layerlens.records.names import (
    ACTIVATION,
    KINDS,
    LAYER_KINDS,
    UPDATE,
    WEIGHT,
    WEIGHT_GRADIENT,
    Key,
    spoken,
)
from tb_layerlens.records.origin import Origin

_CELLS_AT_ONCE = 100_000
# A loss scaler halves its scale at each skipped step, so no scale is left after this many.
_HOPELESS_SKIPS = 40


@dataclass
class Scan:
    harmed: list[int] = field(default_factory=list)
    """The steps at which a NaN or infinity reached the loss or a weight."""
    skipped: list[int] = field(default_factory=list)
    """The steps that the loss scaler skipped."""
    spared: list[int] = field(default_factory=list)
    """The steps whose loss was not finite, if that alone is known to do no harm."""
    deliberate: set[Key] = field(default_factory=set)
    """The tensors that held infinities in a step that was otherwise sound, as masks do."""
    harmless_nan: tuple[int, Key] | None = None


def scan(data: RunData, spares_weights: bool = False) -> Scan:
    """Reads every logged step that is not finite, a bounded number at a time."""
    found = Scan()
    names = {kind: listed for kind in LAYER_KINDS if (listed := data.names(kind))}
    size = max(1, _CELLS_AT_ONCE // max(1, len(data.series)))
    steps = data.non_finite_steps() if names else []
    for start in range(0, len(steps), size):
        if found.harmed and steps[start:] == data.steps[start - len(steps) :]:
            found.harmed += steps[start:]  # The run never recovers, so the rest need not be read.
            break
        _scan_steps(data, names, steps[start : start + size], found, spares_weights)
    _count_endless_skipping(data, found)
    return found


def _scan_steps(
    data: RunData, names: dict[str, list[str]], steps: list[int], found: Scan, spares_weights: bool
) -> None:
    nan, inf = {}, {}
    skipped = np.zeros(len(steps), bool)
    for kind, listed in names.items():
        table = data.table(kind, ("nan", "inf", "flags"), listed, steps)
        nan[kind], inf[kind] = table["nan"] > 0, table["inf"] > 0
        skipped |= flagged(table["flags"], Flag.STEP_SKIPPED)
    if UPDATE in names:  # It is no harm when a weight leaves infinity.
        inf[UPDATE] &= ~(data.table(WEIGHT, ("inf",), names[UPDATE], steps)["inf"] > 0)
    losses = _losses(data, steps)
    for at, step in enumerate(steps):
        nans = [kind for kind in names if nan[kind][:, at].any()]
        infs = [kind for kind in names if inf[kind][:, at].any()]
        has_sound_weights = WEIGHT not in nans and UPDATE not in (*nans, *infs)
        if spares_weights and losses[at] == math.inf and has_sound_weights:
            found.spared.append(step)
            continue
        if skipped[at]:
            found.skipped.append(step)
            continue
        harmed = losses[at] == math.inf or WEIGHT in nans
        harmed |= not {WEIGHT_GRADIENT, UPDATE}.isdisjoint([*nans, *infs])
        if not harmed and found.harmed:
            continue
        infinite = {
            Key(names[k][row], k)
            for k in infs
            if not harmed
            for row in np.flatnonzero(inf[k][:, at])
        }
        # With no loss to tell, only a mask that was always there passes.
        if math.isnan(losses[at]):
            harmed |= bool(nans) or (step != data.steps[0] and not infinite <= found.deliberate)
        if harmed:
            found.harmed.append(step)
            continue
        found.deliberate |= infinite
        if nans and found.harmless_nan is None:
            name = names[nans[0]][int(np.argmax(nan[nans[0]][:, at]))]
            found.harmless_nan = step, Key(name, nans[0])


def _losses(data: RunData, steps: list[int]) -> Array:
    """For each step: 0 if its losses are finite, infinity if one is not, NaN if none is logged."""
    state = np.full(len(steps), np.nan)
    for name, (logged, values) in data.metrics(steps).items():
        if is_loss(name):
            at = np.searchsorted(steps, logged)
            state[at] = np.fmax(state[at], np.where(np.isfinite(values), 0, math.inf))
    return state


def _count_endless_skipping(data: RunData, found: Scan) -> None:
    """Skipping is a fault once it never ends: then no smaller scale helps."""
    skipped = set(found.skipped)
    start = len(data.steps)
    while start and data.steps[start - 1] in skipped:
        start -= 1
    streak = data.steps[start:]
    if len(streak) < 3:
        return
    loss_is_lost = (_losses(data, streak[-3:]) == math.inf).all()
    if loss_is_lost or streak[-1] - streak[0] >= _HOPELESS_SKIPS:
        found.harmed = sorted([*found.harmed, *streak])


def origin_in_logs(data: RunData, seen: Scan) -> Origin:
    step = seen.harmed[0]
    bad = {kind: _non_finite(data, kind, step, seen) for kind in KINDS}
    at = bisect.bisect_left(data.steps, step)
    # A weight that was sound when this step began shows that no earlier step did harm.
    weights_tell = bool(data.names(WEIGHT)) and step not in seen.skipped
    if at and (bad[WEIGHT] or (not weights_tell and data.steps[at - 1] < step - 1)):
        before = data.steps[at - 1]
        if before < step - 1 or not data.names(UPDATE):
            return _range(data, before, step, bad)

    spoilt = {Key(name, kind): value for kind in bad for name, value in bad[kind].items()}
    losses = [float(v[0]) for name, (_, v) in data.metrics([step]).items() if is_loss(name)]
    is_blind, is_hidden = shows_no_layer(data, step), HIDDEN_PASS in data.absences.values()
    faults = Faults(step, spoilt, losses, is_blind=is_blind, hides_backward_pass=is_hidden)
    locator = Locator(faults, data.series, data.structure)
    return locator.old_damage() or _unless_added_before(data, locator.find())


def _unless_added_before(data: RunData, found: Origin) -> Origin:
    """An update is to blame only if all the gradients that were added up for it are logged."""
    if found.stage != stages.UPDATE or not (adding := adding_steps(data, data.steps)):
        return found
    first = first_added(data, found.first_step)
    return found if {*range(first, found.first_step)} <= adding else unseen_sums(first, found)


def shows_no_layer(data: RunData, step: int) -> bool:
    """Whether the model has layers, and the step the output of none."""
    has_layers = any(key.kind == ACTIVATION for key in (*data.series, *data.absences))
    return has_layers and not data.table(ACTIVATION, (), steps=[step]).present.any()


def _range(data: RunData, before: int, step: int, bad: dict[str, dict[str, str]]) -> Origin:
    kind = next((kind for kind in (WEIGHT, *LAYER_KINDS) if bad[kind]), None)
    if kind is None:
        return Origin(stages.UNKNOWN, before + 1, step, why_unknown="no step in between was logged")
    name, value = next(iter(bad[kind].items()))
    # The weights of a step are those that the step before left.
    first = before + 1 if data.names(UPDATE) or kind != WEIGHT else before
    if adding_steps(data, [before]):
        first = first_added(data, before)
    last = step - 1 if kind == WEIGHT else step
    why = (
        f"the logs show step {before} still finite, and then {value} in {spoken(name)} at step "
        f"{step}"
    )
    if step == before + 1:  # Without updates in the logs, the next step's weights tell.
        return Origin(
            stages.WEIGHTS, step, step, value, data.series[Key(name, kind)].layer, name, kind
        )
    return Origin(stages.UNKNOWN, first, last, value, None, name, kind, why_unknown=why)


def _non_finite(data: RunData, kind: str, step: int, seen: Scan) -> dict[str, str]:
    """`NaN` or `Inf` for each tensor that has some, in execution order."""
    table = data.table(kind, ("nan", "inf"), steps=[step])
    counts = zip(table.names, table["nan"][:, 0], table["inf"][:, 0], strict=True)
    return {
        name: "NaN" if nan else "Inf"
        for name, nan, inf in counts
        if nan > 0 or (inf > 0 and Key(name, kind) not in seen.deliberate)
    }
