"""A policy's scores in a file, so that the next run starts with the right experts resident."""

import dataclasses
import json
import reprlib

import numpy as np

from jax_moe_offload.checks import check_count
from jax_moe_offload.placement.files import PathLike, open_input, replacing

FORMAT = "jax_moe_offload.profile"
VERSION = 1
MAX_BYTES = 32 << 20
MAX_EXPERTS = 1 << 20  # Over all layers. At this many, a saved profile is still below MAX_BYTES.


@dataclasses.dataclass(frozen=True, eq=False)
class Profile:
    """Scores, and the shape of the model that they belong to.

    Attributes:
        scores: float [layers, experts], higher for hotter.
        hidden: the size of an expert's input.
        width: the size of an expert's intermediate activation.
    """

    scores: np.ndarray
    hidden: int
    width: int

    def __post_init__(self) -> None:
        scores = np.array(self.scores, np.float64)
        if scores.ndim != 2 or not 0 < scores.size <= MAX_EXPERTS:
            raise ValueError(f"scores have shape {scores.shape}; give [layers, experts], 1 to {MAX_EXPERTS} in all")
        if not np.isfinite(scores).all():
            layer, expert = np.argwhere(~np.isfinite(scores))[0]
            raise ValueError(f"layer {layer}, expert {expert} has the score {scores[layer, expert]}; give a finite one")
        object.__setattr__(self, "scores", scores)
        object.__setattr__(self, "hidden", check_count("hidden", self.hidden, 1))
        object.__setattr__(self, "width", check_count("width", self.width, 1))

    def check(self, layers: int, experts: int, hidden: int, width: int) -> None:
        """Raises a ValueError unless the profile was saved from a model of this shape."""
        saved, model = (*self.scores.shape, self.hidden, self.width), (layers, experts, hidden, width)
        if saved != model:
            shape = "{} layers of {} experts (hidden {}, width {})"
            raise ValueError(
                f"the profile is for another model, with {shape.format(*saved)}, and this one has "
                f"{shape.format(*model)}; save a profile from this model, or start without one"
            )

    def with_more_layers(self, count: int) -> "Profile":
        """Their experts get the mean score."""
        scores = np.pad(self.scores, ((0, count), (0, 0)), constant_values=self.scores.mean())
        return dataclasses.replace(self, scores=scores)

    def save(self, path: PathLike) -> None:
        """Writes JSON with one line for each layer. If that fails, an earlier file at `path` stays whole."""
        layers, experts = self.scores.shape
        head = dict(
            format=FORMAT, version=VERSION, layers=layers, experts=experts, hidden=self.hidden, width=self.width
        )
        fields = "".join(f"  {json.dumps(name)}: {json.dumps(value)},\n" for name, value in head.items())
        rows = ",\n".join(f"    {json.dumps(row)}" for row in self.scores.tolist())
        with replacing("profile", path) as file:
            file.write(f'{{\n{fields}  "scores": [\n{rows}\n  ]\n}}\n'.encode())

    @classmethod
    def load(cls, path: PathLike) -> "Profile":
        """Reads a profile of at most `MAX_BYTES`, in UTF-8, UTF-16 or UTF-32."""
        with open_input("profile", path, MAX_BYTES) as file:
            content = file.read()
        try:
            document = json.loads(content)
        except (ValueError, RecursionError) as error:
            raise ValueError(
                f"the profile {path} is cut short or is not JSON ({error}); save it again, or start without one"
            ) from error
        try:
            return _from_json(document)
        except (ValueError, OverflowError) as error:
            raise ValueError(f"cannot use the profile {path}: {error}") from error


def _from_json(document: object) -> Profile:
    if not isinstance(document, dict) or document.get("format") != FORMAT:
        raise ValueError(f'it lacks "format": "{FORMAT}"; give a file written by save_profile')
    if (version := _whole_number(document, "version")) != VERSION:
        raise ValueError(f"it has version {version} and this release reads {VERSION}; upgrade jax-moe-offload")
    layers, experts, hidden, width = (_whole_number(document, key) for key in ("layers", "experts", "hidden", "width"))
    rows = document.get("scores")
    if not isinstance(rows, list) or len(rows) != layers:
        raise ValueError(f'"scores" is not a list of {layers} rows, one for each layer; save the profile again')
    for layer, row in enumerate(rows):
        if not isinstance(row, list) or len(row) != experts or not set(map(type, row)) <= {int, float}:
            raise ValueError(f"layer {layer} has the scores {reprlib.repr(row)}; give a list of {experts} numbers")
    return Profile(np.array(rows, np.float64), hidden, width)


def _whole_number(document: dict[str, object], name: str) -> int:
    if name not in document:
        raise ValueError(f'it lacks "{name}"; save the profile again')
    value = document[name]
    # JSON has one kind of number, and some tools write 2 as 2.0.
    return check_count(name, int(value) if isinstance(value, float) and value.is_integer() else value, 1)
