"""What a config.json tells of a language model's tables: their sizes, and whether one is the head too."""

import re
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Any

from lipcheck.errors import ModelError
from lipcheck.formats.checkpoint.layers import StoredWeights
from lipcheck.formats.model import Model
from lipcheck.graph import StoredLayer

Config = Mapping[str, Any]

_NOT_OF_WORDS = re.compile(r"wpe|pos(ition\w*)?($|[._])|token_type|segment|attention_bias")
_COUNTS_ROWS = re.compile(r"vocab_size|positions|position_embeddings|n_ctx|num_buckets")
_TIES = re.compile(r"(^|_)(tied?|tying|shared?)_\w*(emb|weight|head)|(emb\w*|weights?)_(tying|tied)")
_OF_TRANSFORMERS = {"model_type", "architectures", "auto_map", "vocab_size"}
_HEADLESS = r"model|for(\w+classification|questionanswering|multiplechoice)"


def rows_listed(configs: Iterable[Config]) -> set[int]:
    """By configs that would also tell of a tied head. Tables of positions may have two rows more."""
    return {
        count + spare
        for config in filter(_is_of_transformers, configs)
        for section in _sections(config)
        for name, count in section.items()
        if type(count) is int and _COUNTS_ROWS.search(name)
        for spare in ((0, 2) if "position" in name else (0,))
    }


def with_tied_heads(model: Model, configs: Mapping[str, Config], weights: StoredWeights) -> Model:
    """`configs` has one for each part of a folder."""
    for part, config in configs.items():
        prefix = f"{part}." if part and weights.state_dicts[1:] else ""
        for table in _tied_tables(config, weights, prefix):
            if model.graph:
                raise ModelError(
                    f"By config.json, '{table.name}' may be the output layer too, which a chain cannot "
                    "count. Name the model's code with --arch."
                )
            if table.kind == "linear":
                continue
            is_taken = any(layer.name == f"{prefix}lm_head" for layer in model.layers)
            name = f"{table.name}.lm_head" if is_taken else f"{prefix}lm_head"
            notice = (
                f"config.json ties the table '{table.name}' to the output layer, listed as '{name}'."
                if _ties(config)
                else f"config.json does not untie the table '{table.name}' from the output layer, listed as "
                f"'{name}'. If it is only looked up, give --table {table.name}."
            )
            head = replace(table, name=name, op="linear", oriented=True)
            model = replace(model, layers=(*model.layers, head), notices=(*model.notices, notice))
    return model


def _tied_tables(config: Config, weights: StoredWeights, prefix: str) -> Iterator[StoredLayer]:
    """transformers ties the two by default, so a config that is silent may tie them."""
    layers = {key: each for key, each in weights.layers.items() if key.startswith(prefix)}
    sizes = [section["vocab_size"] for section in _sections(config) if "vocab_size" in section]
    tables = [each for key, each in layers.items() if each.kind == "embedding" or key in weights.undecided]
    tables = [each for each in tables if not _NOT_OF_WORDS.search(each.name)] or tables
    declared = [layers[key] for key in weights.declared if key in layers]
    heads = [each for each in layers.values() if each.op == "linear"]
    for table in [each for each in tables if each.shape[0] in sizes] or sorted(tables, key=_shape)[-1:]:
        alike = [head for head in heads if head.shape == table.shape and head is not table]
        is_tied = _ties(config) or not (table in declared or _rules_out_a_tie(config, alike))
        if is_tied and not any(head.read().equal(table.read()) for head in alike):
            heads.append(table)
            yield table


def _shape(layer: StoredLayer) -> tuple[int, ...]:
    return layer.shape


def _sections(config: Config) -> list[Config]:
    sections = [config]
    for section in sections:
        sections.extend([each for each in section.values() if isinstance(each, dict)])
    return sections


def _is_of_transformers(config: Config) -> bool:
    return not all(map(_OF_TRANSFORMERS.isdisjoint, _sections(config)))


def _ties(config: Config) -> bool:
    return any(value and _TIES.search(name) for each in _sections(config) for name, value in each.items())


def _rules_out_a_tie(config: Config, heads: Sequence[StoredLayer]) -> bool:
    """A nested model goes by its own section, unless a head is stored."""
    sections = _sections(config)
    if not _is_of_transformers(config):
        return True
    untied = [each for each in sections if each.get("tie_word_embeddings") is False]
    if untied and (heads or all(each in untied for each in sections if "vocab_size" in each)):
        return True
    # Only the library's own classes are known to have no such head, and they are named after the type.
    family = re.sub(r"[\W_]", "", str(config.get("model_type", "")).lower())
    classes = config.get("architectures")
    is_plain = family and "auto_map" not in config and not any("model_type" in each for each in sections[1:])
    return bool(is_plain and isinstance(classes, list) and classes) and all(
        re.fullmatch(f"{family}({_HEADLESS})", str(name).lower()) for name in classes or ()
    )
