"""The keys of a config. One schema serves every command, and each takes the keys that it knows."""

from pathlib import Path
from typing import Annotated, Any, Literal

from pydantic import AfterValidator, BaseModel, BeforeValidator, ConfigDict, Field, ValidationInfo

from lipcheck.config.values import is_built_in, names_a_file, number_if_spelt


def _beside_config(name: str, info: ValidationInfo) -> Path:
    if "\0" in name:
        raise ValueError("a path cannot hold a NUL character")
    try:
        return Path(info.context or ".") / Path(name.replace("\\", "/")).expanduser()
    except RuntimeError as error:
        raise ValueError("there is no such home folder") from error


def _locate_code(arch: str, info: ValidationInfo) -> str:
    file, colon, factory = arch.rpartition(":")
    if is_built_in(arch) or not file.lower().endswith(".py"):
        return arch
    return f"{_beside_config(file, info)}{colon}{factory}"


def _locate_array(value: Any, info: ValidationInfo) -> Any:
    return str(_beside_config(value, info)) if isinstance(value, str) and names_a_file(value) else value


def _as_list(value: Any) -> Any:
    return [value] if isinstance(value, str) else value


def _as_ends(value: Any) -> Any:
    return value.split(",") if isinstance(value, str) else _as_pair(value)


def _as_globs(value: Any) -> Any:
    return value if isinstance(value, dict) else {"*": value}


def _as_pair(box: Any) -> Any:
    return [box["lo"], box["hi"]] if isinstance(box, dict) and box.keys() == {"lo", "hi"} else box


def _as_shape_flags(shapes: Any) -> Any:
    """Every way to write shapes, as the strings that --input-shape takes."""

    def spelt(shape: Any) -> Any:
        flat = isinstance(shape, list) and all(isinstance(size, str) for size in shape)
        return ",".join(shape) if flat else shape

    if isinstance(shapes, dict):
        return [f"{name}={spelt(shape)}" for name, shape in shapes.items()]
    if isinstance(shapes, list) and not all(str(size).isdigit() for size in shapes):
        return [spelt(shape) for shape in shapes]
    return [spelt(shapes)]


Text = Annotated[str, Field(min_length=1)]
File = Annotated[Text, AfterValidator(_beside_config)]
Limit = Annotated[float, Field(ge=0, allow_inf_nan=False)]
Positive = Annotated[float, Field(gt=0, allow_inf_nan=False)]
Norm = Annotated[
    Literal["1", "2", "inf"], BeforeValidator(lambda norm: str(norm).lower().lstrip(".l").removesuffix(".0"))
]
Format = Annotated[
    Literal["text", "json", "markdown", "html", "junit"], BeforeValidator(lambda name: str(name).lower())
]
Number = Annotated[float, BeforeValidator(number_if_spelt)]
Corner = Number | list[Number]
Interval = Annotated[tuple[Number, Number], BeforeValidator(_as_ends)]
Intervals = Annotated[dict[str, Interval], Field(min_length=1)]
Range = Annotated[
    Text | tuple[Corner, Corner] | Intervals, BeforeValidator(_as_pair), AfterValidator(_locate_array)
]
Array = Annotated[Text | list[Number], AfterValidator(_locate_array)]
Several = Annotated[list[Text], Field(min_length=1), BeforeValidator(_as_list)]
Files = Annotated[
    list[Annotated[File, AfterValidator(lambda path: str(path))]],
    Field(min_length=1),
    BeforeValidator(_as_list),
]


class ModelSettings(BaseModel):
    """What can be set for one model."""

    model_config = ConfigDict(extra="forbid")

    model: File | None = None
    input_shape: Annotated[list[Text], BeforeValidator(_as_shape_flags)] | None = None
    arch: Annotated[Text, AfterValidator(_locate_code)] | None = None
    fix: dict[str, Array] | None = None
    weights: Text | None = None
    table: Annotated[list[Text], BeforeValidator(_as_list)] | None = None
    side: Text | None = None
    padding: Text | None = None
    units: Text | None = None

    module: Text | None = None
    until: Text | None = None
    minus_identity: Annotated[float, Field(allow_inf_nan=False)] | None = None
    input_scale: Array | None = None
    output_scale: Array | None = None
    norm: Norm | None = None
    gains: bool | None = None
    input_names: Text | list[Text] | None = None
    output_names: Text | list[Text] | None = None

    input_range: Range | None = None
    around: File | None = None
    within: Positive | None = None
    any_size: bool | None = None

    tight: bool | None = None
    gap: Positive | None = None
    timeout: Positive | None = None
    device: Text | None = None
    seed: int | None = None
    data: File | None = None
    preprocess: Text | None = None

    max_bound: Limit | None = None
    max_layer: Annotated[dict[str, Limit], Field(min_length=1), BeforeValidator(_as_globs)] | None = None
    max_module: Annotated[dict[str, Limit], Field(min_length=1)] | None = None
    max_slope: Limit | None = None
    baseline: File | None = None
    max_growth: Limit | None = None
    tolerance: Annotated[Limit, Field(lt=1)] | None = None

    slope_range: Intervals | None = None
    increasing: Several | None = None
    decreasing: Several | None = None
    output_range: Intervals | None = None
    property: Files | None = None

    certificate: File | None = None

    radius: Annotated[Limit, BeforeValidator(number_if_spelt)] | None = None

    target: Positive | None = None
    per_layer: bool | None = None
    layer: Annotated[list[Text], BeforeValidator(_as_list)] | None = None
    exact: bool | None = None
    dry_run: bool | None = None
    in_place: bool | None = None

    holdout: File | None = None
    keep: Literal["outputs", "decisions"] | None = None
    collapse: bool | None = None
    limit: Positive | None = None
    steps: Annotated[int, Field(gt=0)] | None = None
    iterations: Annotated[int, Field(gt=0)] | None = None


class TopLevel(ModelSettings):
    """Settings at the top hold for every entry of `models`, unless the entry has its own."""

    format: Format | None = None
    models: Annotated[list[ModelSettings], Field(min_length=1)] | None = None
