import pytest
import torch
from torch import nn

import lipcheck
from tests.training.zoo import ZOO, Wired, dense, filters, made, strided, tied


def steepest_jacobian(model, shape, norm):
    points = torch.randn(3, *shape, generator=torch.Generator().manual_seed(1))
    jacobians = [torch.func.jacrev(model)(x).reshape(-1, x.numel()).detach() for x in points]
    return max(torch.linalg.matrix_norm(each, float(norm)).item() for each in jacobians)


def tuned(bound, steps):
    optimiser = torch.optim.Adam(bound.parameters(), lr=0.1)
    for _ in range(steps):
        optimiser.zero_grad()
        bound().log().backward()
        optimiser.step()
    return bound().item()


@pytest.mark.parametrize("norm", [2, "inf", 1])
@pytest.mark.parametrize("maker", ZOO)
def test_it_is_above_real_slopes_and_reaches_every_weight(maker, norm):
    model, shape = made(maker)
    value = lipcheck.differentiable_bound(model, input_shape=shape, norm=norm)()
    value.backward()
    assert value.item() >= steepest_jacobian(model, shape, norm)
    assert all(weight.grad.any() for name, weight in model.named_parameters() if name.endswith("weight"))


@pytest.mark.slow
@pytest.mark.parametrize("maker", ZOO)
def test_its_multipliers_take_it_to_the_proved_bound(maker, request):
    if maker.__name__ in ("strided", "upsampling"):
        request.applymarker(pytest.mark.xfail(reason="it settles about 20% above the proof", strict=True))
    model, shape = made(maker)
    proved = lipcheck.estimate(model, input_shape=shape, tight=True).network.upper
    assert tuned(lipcheck.differentiable_bound(model, input_shape=shape), 60) == pytest.approx(
        proved, rel=0.1
    )


@pytest.mark.parametrize("maker", [tied, strided])
def test_it_follows_the_model_as_that_changes(maker):
    model, shape = made(maker)
    bound = lipcheck.differentiable_bound(model, input_shape=shape)
    for tensor in model.state_dict().values():
        if tensor.is_floating_point():
            tensor.mul_(torch.rand_like(tensor) + 0.5)
    assert bound().item() == pytest.approx(
        lipcheck.differentiable_bound(model, input_shape=shape)().item(), rel=1e-3
    )


def test_at_any_size_it_finds_the_peak_of_a_filter():
    model, shape = made(filters)
    blur = model[0]
    blur.weight.data.fill_(1 / 6)
    bound = lipcheck.differentiable_bound(blur, input_shape=shape, any_size=True)
    value = [bound() for _ in range(10)][-1]
    assert value.item() == pytest.approx(3, rel=0.01)
    assert (torch.autograd.grad(value, blur.weight)[0] * blur.weight).sum().item() == pytest.approx(
        value.item()
    )


@pytest.mark.parametrize("maker", [dense, strided])
def test_a_layer_of_zeros_has_finite_gradients_and_one_of_nans_gives_nan(maker):
    model, shape = made(maker)
    bound = lipcheck.differentiable_bound(model, input_shape=shape)
    model[-1].weight.data.zero_()
    bound().backward()
    assert bound() < 1e-20 and model[0].weight.grad.isfinite().all()
    model[0].weight.data.fill_(torch.nan)
    assert bound().isnan()


def test_its_parameters_are_not_the_model_s():
    model, shape = made(dense)
    own = set(lipcheck.differentiable_bound(model, input_shape=shape).parameters())
    assert own and own.isdisjoint(model.parameters())


def test_a_weight_that_it_cannot_follow_is_named():
    def wiring(x, first, second):
        return second(nn.functional.linear(x, first.weight @ first.weight).relu())

    with pytest.warns(UserWarning, match="as constant"):
        lipcheck.differentiable_bound(
            Wired(wiring, first=nn.Linear(3, 3), second=nn.Linear(3, 1)), input_shape=(1, 3)
        )


def test_a_model_without_a_bound_is_refused():
    model = Wired(lambda x, layer: layer(x) * x, layer=nn.Linear(2, 2))
    with pytest.raises(lipcheck.ModelError, match="no bound"):
        lipcheck.differentiable_bound(model, input_shape=(1, 2))
