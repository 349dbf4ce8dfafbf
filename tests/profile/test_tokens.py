"""Slopes from embeddings, against the Jacobian of the same function written on the rows."""

import math
from pathlib import Path

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import lipcheck
from tests.models import Lambda
from tests.profile.oracle import true_slopes


def slopes(model, data, **options):
    return pytest.approx(list(lipcheck.profile(model, data=data, **options).slopes), rel=1e-3)


def tables():
    return nn.Embedding(900, 2), nn.Embedding(900, 2)


@torch.jit.script
def hundreds(tokens):
    return tokens // 100


def edited(t, e, q):
    index = torch.zeros(1, 2, dtype=torch.long)
    index[0].copy_(t[0])
    return 0.1 * e(t).sum(1) + 50 * q(index).sum(1)


BOTH = math.sqrt(2 * 0.1**2 + 2 * 50**2)
LINEAR = {
    "a quotient": (lambda t, e, q: 0.1 * e(t).sum(1) + 50 * q(t // 100).sum(1), BOTH),
    "through reals": (lambda t, e, q: 0.1 * e(t).sum(1) + 50 * q((t / 100).long()).sum(1), BOTH),
    "in TorchScript": (lambda t, e, q: 0.1 * e(t).sum(1) + 50 * q(hundreds(t)).sum(1), BOTH),
    "in place": (edited, BOTH),
    "indexing": (lambda t, e, q: 0.1 * e(t).sum(1) + 50 * q.weight[t].sum(1), BOTH),
    "selecting": (lambda t, e, q: 0.1 * e(t).sum(1) + 50 * q.weight.index_select(0, t[0]).sum(0), BOTH),
    "a bag": (lambda t, e, q: 0.1 * e(t).sum(1) + 100 * F.embedding_bag(t, q.weight), BOTH),
    "a pair": (lambda t, e, q: 50 * (e(t[:, 0]) - e(t[:, 1])) + 0.1 * e(t[:, 0]), math.hypot(50.1, 50)),
    "an overlap": (lambda t, e, q: e(t).sum(1) + 2 * e(t[:, [1]]).sum(1), math.hypot(1, 3)),
    "a mirror": (lambda t, e, q: e(t) + e(t.flip(1)), 2),
    "a copy": (lambda t, e, q: e(t) + e(torch.tensor(t)), 2),
    "one quotient twice": (lambda t, e, q: e(t // 100) + e(t // 100), 2),
    "two quotients": (lambda t, e, q: e(t // 100) + e(t // 200), math.sqrt(2)),
    "a mask": (lambda t, e, q: (e(t) * (t != 0).float()[..., None]).sum(1), math.sqrt(2)),
    "positions": (lambda t, e, q: e(t) + 50 * q(torch.arange(t.shape[1])) + q(torch.zeros_like(t)), 1),
    "a test in Python": (lambda t, e, q: e(t) * (-1 if t[0, 0].item() == 4 else 1), 1),
}


@pytest.mark.parametrize("name", LINEAR)
def test_no_sample_decides_for_another(name):
    fn, truth = LINEAR[name]
    model, tokens = Lambda(fn, *tables()), torch.tensor([[4, 4], [700, 200], [1, 2]])
    for data in (tokens, tokens.flip(0), tokens[:1]):
        assert slopes(model, data) == [truth] * len(data)


def test_a_lookup_that_only_a_later_sample_makes():
    model = Lambda(lambda t, e, q: 0.1 * e(t).sum(1) + (0 if t[0, 0] < 3 else 50 * q(t).sum(1)), *tables())
    result = lipcheck.profile(model, data=torch.tensor([[1, 2], [7, 2]]))
    assert result.slopes == pytest.approx([0.1 * math.sqrt(2), BOTH], rel=1e-3)
    assert "'layers.1'" in result.assumptions[-1]


def test_a_bag_with_padding():
    bag, tokens = nn.EmbeddingBag(9, 3, mode="sum", padding_idx=8), torch.tensor([[1, 8, 2], [3, 4, 5]])
    truth = [
        true_slopes(lambda rows: rows.sum(1).sin(), bag.weight[row[row != 8]].detach()[None])[0]
        for row in tokens
    ]
    assert slopes(Lambda(lambda t, bag: bag(t).sin(), bag), tokens) == truth


def test_scores_that_the_tokens_pick():
    model, tokens = (
        Lambda(lambda t, e: e(t).log_softmax(2).gather(2, t[..., None]), nn.Embedding(3, 3)),
        [2, 0],
    )
    rows = model.layers[0].weight[tokens].detach()[None]
    truth = true_slopes(lambda rows: rows.log_softmax(2)[0, [0, 1], tokens], rows)
    assert slopes(model, torch.tensor([tokens])) == truth


@pytest.mark.parametrize(
    "other",
    [
        lambda t, q: F.one_hot(t, 900).float() @ q.weight,
        lambda t, q: F.one_hot(t.long(), 900).float() @ q.weight,
        lambda t, q: (2 * q.weight)[t],
        lambda t, q: t[..., None],
        lambda t, q: t[0, 1].item(),
        lambda t, q: q(torch.tensor(t.tolist())),
        lambda t, q: t[..., None] if t[0, 0] > 3 else 0,
    ],
)
def test_tokens_that_reach_the_output_another_way_are_refused(other):
    model = Lambda(lambda t, e, q: e(t) + 50 * other(t, q), *tables())
    with pytest.raises(lipcheck.ModelError, match=r"nn\.Embedding"):
        lipcheck.profile(model, data=torch.tensor([[1, 2], [7, 2]]))


class Tabular(nn.Module):
    def __init__(self):
        super().__init__()
        self.cities = nn.Embedding(300, 1)

    def forward(self, city, age):
        return 3 * self.cities(city[:, 0]) + 4 * age


@pytest.mark.parametrize("rows", ["299,30\n0,41", "299,30.0\n0,41.0", "299,30\n0,41.5", "1,0\n0,1"])
def test_a_category_beside_a_number_however_it_is_spelt(rows):
    Path("t.csv").write_text(f"city,age\n{rows}\n")
    apart = Tabular()
    together = Lambda(lambda x, f: f(x[:, :1].long(), x[:, 1:].float()), apart)
    assert slopes(apart, "t.csv", input_shape=[(1, 1), (1, 1)]) == [5, 5]
    assert slopes(together, "t.csv") == [5, 5]
    assert slopes(together, "t.csv", input_names="city,age", input_scale=[1, 10]) == [math.hypot(3, 40)] * 2


def test_real_numbers_that_are_only_tokens_are_no_input():
    model = Lambda(lambda x, e: 3 * e(x.long()), nn.Embedding(9, 2))
    result = lipcheck.profile(model, data=torch.tensor([[8.0, 0.0]]), minus_identity=1)
    assert result.slopes == pytest.approx([2])


def test_a_part_that_looks_tokens_up_itself():
    model = Lambda(lambda t, e, part: part(t, e(t)[:, 0]), nn.Embedding(9, 1), Tabular())
    assert slopes(model, torch.tensor([[1], [2]]), module="layers.1") == [5, 5]


@pytest.mark.parametrize("family", ["Bert", "GPT2"])
def test_a_language_model_with_a_mask_and_tables_of_positions(family):
    transformers = pytest.importorskip("transformers")
    sizes = {"vocab_size": 20, "hidden_size": 8, "num_hidden_layers": 1, "num_attention_heads": 2}
    config = getattr(transformers, f"{family}Config")(**sizes, intermediate_size=8, use_cache=False)
    model, tokens = getattr(transformers, f"{family}Model")(config).eval(), torch.randint(20, (2, 4))
    mask = torch.ones_like(tokens).tril(2)
    found = slopes(model, {"input_ids": tokens, "attention_mask": mask}, until="last_hidden_state")
    rows = model.double().get_input_embeddings()(tokens).detach()
    assert found == [
        true_slopes(lambda x, own=own: model(inputs_embeds=x, attention_mask=own[None])[0], row[None])[0]
        for row, own in zip(rows, mask, strict=True)
    ]
