"""A remedy leaves alone what `check` proves, and does its whole job or none of it."""

import pytest
import torch
from torch import nn

import lipcheck
from lipcheck.errors import RewriteError
from lipcheck.progress import listen
from tests.models import Lambda, linear_of, random_mlp

REMEDIES = pytest.mark.parametrize("command", [lipcheck.normalize, lipcheck.finetune])
BOX = {"input_range": (-1, 1)}


def cancelling():
    """The slope is 1. Only branching sees that a steep unit, fed by two that cancel, is never on."""
    first, second = linear_of([[1.0]] * 3, [2.0, 0, 0]), linear_of([[1.0, 0, 0], [0, 1, -1]], [0.0, -0.1])
    return nn.Sequential(first, nn.ReLU(), second, nn.ReLU(), linear_of([[1.0, 100]]))


def uneven():
    return nn.Sequential(linear_of([[3.0, 1], [0, 1]]), nn.Tanh(), linear_of([[1.0, 0], [-2, 3]]))


def are_equal(one, other):
    return all(map(torch.equal, one.parameters(), other.parameters()))


@REMEDIES
@pytest.mark.parametrize(
    ("make", "target", "options", "needs_tight"),
    [(cancelling, 1.1, BOX, True), (uneven, 20, {}, False)],
)
def test_what_check_proves_is_left_alone(command, make, target, options, needs_tight):
    assert lipcheck.check(make(), max_bound=target, **options).passed != needs_tight
    result = command(make(), target=target, **options)
    assert not result.changed and are_equal(result.module, make())
    assert result.to_dict()["needs_tight"] is needs_tight


@pytest.mark.slow
@REMEDIES
def test_what_tuning_proves_everywhere_is_left_alone(command):
    torch.manual_seed(0)
    model = random_mlp(3, 4, 4, 2)
    default, tight = (lipcheck.estimate(model, tight=each).network.upper for each in (False, True))
    result = command(model, target=(default + tight) / 2)
    assert result.needs_tight and are_equal(result.module, model)


def test_a_large_layer_is_no_reason_to_change_a_network_that_passes():
    model = nn.Sequential(linear_of([[0.01]]), nn.ReLU(), linear_of([[5.0]]))
    assert are_equal(lipcheck.normalize(model, target=1).module, model)


@pytest.mark.slow
def test_a_loose_bound_on_a_region_does_not_decide_the_factor():
    result = lipcheck.normalize(cancelling(), target=0.5, **BOX)
    assert 0.45 < result.alpha <= 0.5 and result.needs_tight
    assert lipcheck.check(result.module, max_bound=0.5, tight=True, **BOX)


@REMEDIES
def test_ctrl_c_during_the_first_proof_ends_the_run(command, tmp_path):
    def interrupt(task, *_):
        if task == "Branching" and not sent:
            sent.append(task)
            raise KeyboardInterrupt

    sent = []
    torch.save(cancelling(), path := tmp_path / "m.pt")
    with listen(interrupt), pytest.raises(KeyboardInterrupt):
        command(path, target=1.1, **BOX)
    assert list(tmp_path.iterdir()) == [path]


def test_a_module_in_training_mode_comes_back_in_the_mode_of_the_proof():
    model = nn.Sequential(linear_of([[4.0]]), nn.BatchNorm1d(1))
    assert lipcheck.check(lipcheck.normalize(model, target=2).module, max_bound=2) and model.training


def test_quality_is_measured_on_data_alone_and_in_the_stored_dtype():
    model = nn.Sequential(linear_of([[40.0], [50.0]]), nn.Sigmoid())
    assert lipcheck.normalize(model, target=1).drift is None
    x = torch.linspace(-0.3, 1, 50)[:, None]
    result = lipcheck.normalize(model, target=1, data=x)
    kept = (result.module(x).argmax(1) == model(x).argmax(1)).double().mean().item()
    assert result.drift.agreement == pytest.approx(kept, abs=0.03) and kept < 0.7


@pytest.mark.parametrize("per_layer", [False, True])
def test_rescaling_leaves_no_constant(per_layer):
    model = nn.Sequential(linear_of([[2.0]]), nn.ReLU(), linear_of([[2.0]], [1.0]), nn.Sigmoid())
    with pytest.raises(RewriteError, match=r"constant|same outputs"):
        lipcheck.normalize(model, target=1e-6, per_layer=per_layer)


class Step(nn.Module):
    def __init__(self, with_head):
        super().__init__()
        self.a, self.b = linear_of([[5.0]]), linear_of([[3.0]]) if with_head else nn.Identity()
        self.head = linear_of([[2.0]]) if with_head else nn.Identity()

    def forward(self, x, h):
        return self.head((self.a(x) + self.b(h)).relu())


HELD = {"input_shape": {"x": (1, 1), "h": (1, 1)}, "fix": {"h": 0}}


def test_the_factor_holds_at_every_value_of_a_held_input():
    model, x, h = Step(True), torch.randn(20, 1), torch.randn(20, 1)
    result = lipcheck.normalize(model, target=0.5, **HELD)
    assert torch.allclose(result.module(x, h), result.alpha * model(x, h), atol=1e-5)
    layers = lipcheck.normalize(model, target=0.5, per_layer=True, **HELD).module
    assert all(0.49 < weight.item() <= 0.5 for weight in layers.parameters())
    with pytest.raises(RewriteError, match="--fix"):
        lipcheck.normalize(Step(False), target=0.5, **HELD)


def test_the_matrices_of_a_recurrent_layer_are_rescaled():
    model = Lambda(lambda x, rnn: rnn(x)[0], nn.GRU(2, 2, batch_first=True))
    for weight in model.parameters():
        weight.data = torch.linspace(-9, 7, weight.numel()).reshape(weight.shape)
    new = lipcheck.normalize(model, target=1, per_layer=True, input_shape=(1, 3, 2)).module
    assert [0.99 < torch.linalg.matrix_norm(w, 2) <= 1 for w in new.parameters() if w.dim() == 2] == [
        True
    ] * 2


def test_layers_past_the_cut_are_not_fed_other_values():
    with pytest.raises(RewriteError, match="'2' lies past --until"):
        lipcheck.normalize(uneven(), target=1, until="0")


@REMEDIES
def test_a_part_does_not_change_a_weight_that_it_shares_with_the_rest(command):
    model = nn.Sequential(linear_of([[3.0]]), nn.Tanh(), linear_of([[3.0]]))
    model[2].weight = model[0].weight
    for part in "02":
        with pytest.raises(RewriteError, match=r"outside --module|untied"):
            command(model, target=2, module=part, **BOX)
