"""A limit holds for everything that its glob names, as the PyTorch model has it, or the gate refuses."""

from collections import OrderedDict

import numpy as np
import pytest
import torch
from torch import nn
from torch.nn import functional

import lipcheck
from tests.onnx.building import model_of, node, save

pytestmark = pytest.mark.filterwarnings(
    "ignore::DeprecationWarning", "ignore::FutureWarning", "ignore:Constant folding"
)

X = torch.zeros(1, 1)
IMAGE = torch.zeros(1, 1, 4, 4)
ONE = np.ones((1, 1, 1, 1), np.float32)


def times(factor, kind=nn.Linear, *sizes):
    layer = kind(1, 1, *sizes)
    nn.init.constant_(layer.weight, factor)
    return layer


def chain(**modules):
    return nn.Sequential(OrderedDict(modules)).eval()


class Net(nn.Module):
    def __init__(self, run, **modules):
        super().__init__()
        self.run = run
        for name, module in modules.items():
            self.add_module(name, module)
        self.eval()

    def forward(self, x):
        return self.run(self, x)


def exported(module, x, folder, **options):
    torch.onnx.export(module, (x,), folder / "m.onnx", dynamo=False, **options)
    return folder / "m.onnx"


def recorded(op, inputs, output, *scopes, rule="", **attributes):
    """A node as the dynamo exporter writes it."""
    made = node(op, inputs, output, **attributes)
    made.metadata_props.add(key="pkg.torch.onnx.name_scopes", value=repr(["", *scopes, op.lower()]))
    made.metadata_props.add(key="pkg.onnxscript.rewriter.rule_name", value=rule)
    return made


def uppers(model, **options):
    return {each.module or each.layer: each.upper for each in lipcheck.check(model, **options).checks}


def refused(model, cause, **options):
    with pytest.raises(lipcheck.LipcheckError, match=cause):
        lipcheck.check(model, **options)


def test_a_norm_folded_across_the_edge_of_a_part_is_refused(tmp_path):
    norm = nn.BatchNorm2d(1)
    nn.init.constant_(norm.weight, 50)
    block = nn.Sequential(norm, nn.Softplus(), times(1, nn.Conv2d, 1))
    model = chain(both=chain(stem=times(1, nn.Conv2d, 1), block=block))
    path = exported(model, IMAGE, tmp_path)
    for name in ("both.stem", "both.block"):
        refused(path, "BatchNorm", max_module={name: 5})
    assert uppers(path, max_module={"both": 51}) == {"both": pytest.approx(50, rel=1e-3)}
    path = exported(model, IMAGE, tmp_path, do_constant_folding=False)
    assert uppers(path, max_module={"both.block": 51}) == {"both.block": pytest.approx(50, rel=1e-3)}


@pytest.mark.parametrize(("op", "one"), [("Conv", ONE), ("Gemm", ONE[0, 0])])
@pytest.mark.parametrize("weight", ["net.stem.weight", "val_3"])
def test_so_is_one_that_dynamo_records_as_the_norm(op, one, weight, tmp_path):
    nodes = [
        recorded("Relu", "x", "r", "net", "net.stem"),
        recorded(op, f"r,{weight}", "h", "net", "net.block", "net.block.0", rule=f"FuseBatchNormInto{op}"),
        recorded("Relu", "h", "y", "net", "net.block", "net.block.1"),
    ]
    path = save(model_of(nodes, list(one.shape), {weight: one}), tmp_path)
    for name in ("net.stem", "net.block"):
        refused(path, "BatchNorm", max_module={name: 5})
    assert lipcheck.check(path, max_module={"net": 1.1, "net.block.1": 1.1})


def test_residual_blocks_keep_their_norms(tmp_path):
    def block():
        layers = {"conv": times(0.5, nn.Conv2d, 1), "bn": nn.BatchNorm2d(1), "relu": nn.ReLU()}
        return Net(lambda m, x: m.relu(x + m.bn(m.conv(m.relu(x)))), **layers)

    path = exported(chain(layer=nn.Sequential(block(), block())), IMAGE, tmp_path)
    assert lipcheck.check(path, max_module={"layer.?": 1.51})


def test_every_call_of_an_exported_submodule_counts(tmp_path):
    def run(m, x):
        return m.pool(x) + m.pool(m.relu(m.wide(m.relu(x))))

    modules = {"pool": Net(lambda _, x: x.sum(-1)), "wide": nn.Linear(4, 100), "relu": nn.ReLU()}
    path = exported(Net(run, **modules), torch.zeros(1, 4), tmp_path)
    assert uppers(path, max_module={"pool": 11, "relu": 1.1}) == pytest.approx({"pool": 10, "relu": 1})


def test_calls_that_meet_are_refused_and_a_numbered_sibling_is_no_call(tmp_path):
    modules = {"scale": Net(lambda _, x: x / 2), "fc": times(1), "fc_1": times(50)}
    path = exported(Net(lambda m, x: m.fc_1(m.fc(m.scale(m.scale(x)))), **modules), X, tmp_path)
    refused(path, "more than once", max_module={"scale": 0.3})
    assert lipcheck.check(path, max_module={"fc": 1.1})


@pytest.mark.parametrize("form", ["module", "tied", "torchscript", "onnx", "onnx of any size"])
def test_a_shared_layer_goes_by_each_of_its_names(form, tmp_path):
    shared, again = times(50), times(1)
    again.weight = shared.weight
    model = chain(
        enc=nn.Sequential(times(1), shared), dec=nn.Sequential(again if form == "tied" else shared, times(2))
    )
    if form == "torchscript":
        torch.jit.script(model).save(tmp_path / "m.pt")
        model = tmp_path / "m.pt"
    elif form == "onnx":
        model = exported(model, X, tmp_path)
    elif form == "onnx of any size":
        sizes = {"input_names": ["x"], "dynamic_axes": {"x": {1: "length"}}}
        model = exported(model, X[None], tmp_path, **sizes)
    assert max(uppers(model, max_layer={"dec.*": 5}, trust=True).values()) == pytest.approx(50)
    assert lipcheck.check(model, max_layer={"dec.1": 5, "enc.0": 1.1}, trust=True)


def test_normalize_chooses_the_rows_that_the_gate_does():
    shared = times(50)
    model = chain(enc=nn.Sequential(times(7), shared), dec=nn.Sequential(shared, times(2)))
    new = lipcheck.normalize(model, target=5, per_layer=True, layer="dec.*").module
    assert new.enc[0].weight == 7 and 4.9 < new.dec[0].weight <= 5


def test_a_layer_goes_by_the_weights_that_it_is_computed_from(tmp_path):
    def run(m, x):
        return functional.linear(m.head1(x), torch.cat([m.head2.weight, 0 * m.head2.weight]))

    model = Net(run, head1=times(1), head2=times(50))
    nodes = [
        recorded("MatMul", "x,head1.weight", "h", "head1"),
        recorded("Concat", "head2.weight,head2.weight", "w", "attention", axis=1),
        recorded("MatMul", "h,w", "g", "attention"),
        recorded("Relu", "g", "y", "attention"),
    ]
    path = save(model_of(nodes, [1, 1], {"head1.weight": [[1.0]], "head2.weight": [[50.0]]}), tmp_path)
    for each in (model, path):
        assert not lipcheck.check(each, max_layer={"head?": 5})
        assert lipcheck.check(each, max_layer={"head1": 5})
        refused(each, "'head2'.* call|call of 'head2'", max_module={"head?": 5})


def test_a_match_whose_call_is_not_recorded_is_refused(tmp_path):
    steep, spare = chain(inner=times(50)), times(50)
    model = Net(lambda m, x: m.b1.inner(m.b0(x)), b0=times(1), b1=steep, spare=spare)
    for each in (model, exported(model, X, tmp_path)):
        refused(each, "'b1'", max_module={"b?": 5})
        assert lipcheck.check(each, max_module={"[bs][0p]*": 5})


def test_a_list_of_modules_is_covered_by_its_members(tmp_path):
    model = Net(lambda m, x: m.b1[0](m.b0(x)), b0=times(1), b1=nn.ModuleList([times(4)]))
    for each in (model, exported(model, X, tmp_path)):
        assert uppers(each, max_module={"*": 5}).keys() == {"b0", "b1.0"}
        refused(each, r"as in `b1\.\*`", max_module={"b?": 2})


@pytest.mark.parametrize(
    ("mode", "size"), [("reflect", 4), ("replicate", 4), ("replicate", 1), ("circular", 4)]
)
def test_padding_counts_in_the_row_of_an_exported_convolution(mode, size, tmp_path):
    conv = nn.Conv2d(1, 1, 3, padding=2, padding_mode=mode, bias=False)
    conv.weight.data.zero_()[0, 0, 0, 0] = 1
    model, x = chain(conv=conv), torch.zeros(1, 1, size, size)
    jacobian = torch.autograd.functional.jacobian(model, x).reshape(-1, size**2)
    path = exported(model, x, tmp_path)
    for norm in (2, 1):
        true = float(torch.linalg.matrix_norm(jacobian, norm))
        assert true <= uppers(path, max_layer=1.1, norm=norm)["conv"] * (1 + 1e-6) <= 1.01 * true
    path = exported(model, x, tmp_path, input_names=["x"], dynamic_axes={"x": {2: "height", 3: "width"}})
    for sizes in [{}] + [{"input_shape": x.shape, "any_size": True}] * (mode == "reflect"):
        assert uppers(path, max_layer=99, **sizes)["conv"] >= torch.linalg.matrix_norm(jacobian, 2)


def test_zero_padding_and_a_join_of_channels_leave_the_row_alone(tmp_path):
    wide = nn.Conv2d(2, 1, 1)
    wide.weight.data = torch.tensor([1.0, 0.0]).view(1, 2, 1, 1)
    modules = {"pad": nn.ZeroPad2d(1), "conv": times(1, nn.Conv2d, 1), "wide": wide}
    model = Net(lambda m, x: m.wide(torch.cat([x := m.conv(m.pad(x)), x[:, :1]], 1)), **modules)
    assert lipcheck.check(exported(model, IMAGE, tmp_path), max_layer=1.01)
