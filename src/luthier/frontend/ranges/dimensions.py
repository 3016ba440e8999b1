"""Turns --shape and --dim into shape sets, in which every axis of every input has a number or a named range."""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field

from onnx import TensorProto

from luthier.errors import flag_name
from luthier.frontend.importing import ParsedModel
from luthier.frontend.inputs import Shapes, fed_inputs, shape_sets, shapes_by_input
from luthier.frontend.wording import as_text
from luthier.ir.extents import Dim

_NO_NAMES = ("", "?", "none", "null", "-1", "0")  # what exporters write for a dimension without a name


@dataclass(frozen=True)
class Axis:
    """An input's axis as the file declares it. Names are spelt as --dim takes them."""

    input: str
    number: int
    rank: int
    label: str  # the file's name for it, if it has any
    extent: int | None  # None if it is open
    of_floats: bool = False  # whether the input holds them

    @property
    def place(self) -> str:
        return flag_name(f"{self.input}[{self.number}]")

    @property
    def name(self) -> str:
        return self.place if self.label.lower() in _NO_NAMES else self.label

    def among(self, dims: Collection[str]) -> str | None:
        """Return the name under which it has a range. Spaces do not count, as in "past + 1"."""
        spellings = {name.replace(" ", ""): name for name in dims}
        alike = spellings.get(self.label.replace(" ", ""))
        return next((name for name in (self.place, self.label, alike) if name in dims), None)


@dataclass
class ShapeSet:
    """The inputs' shapes for one graph, or for the graphs of one range."""

    shapes: dict[str, tuple[int | str, ...]] = field(default_factory=dict)  # a string names one of `dims`
    dims: dict[str, Dim] = field(default_factory=dict)
    missing: list[Axis] = field(default_factory=list)  # the open axes that nothing gives a size

    def extent(self, name: str, dim: Dim) -> int | str:
        """Enter a range, and return what stands for it in a shape."""
        self.dims[name] = dim
        return name

    @property
    def form(self) -> dict[str, list[object]]:
        """What is equal for sets that take the same inputs, whether a fixed size has a name or not."""
        spelt = {name: dim.low if dim.low == dim.high else (name, dim) for name, dim in self.dims.items()}
        return {name: [spelt[x] if isinstance(x, str) else x for x in shape] for name, shape in self.shapes.items()}


def declared_axes(model: ParsedModel, consts: Collection[str]) -> dict[str, list[Axis] | None]:
    """Return each input's axes, or None where not even the rank is declared."""
    found: dict[str, list[Axis] | None] = {}
    for info in fed_inputs(model.graph, consts):
        dims = info.type.tensor_type.shape.dim
        axes, of_floats = [], info.type.tensor_type.elem_type in (TensorProto.FLOAT, TensorProto.FLOAT16)
        for number, dim in enumerate(dims):
            label = str(dim.dim_value) if dim.HasField("dim_value") else flag_name(as_text(dim.dim_param))
            extent = dim.dim_value if dim.dim_value > 0 else None
            axes.append(Axis(info.name, number, len(dims), "" if extent else label, extent, of_floats))
        found[info.name] = axes if info.type.tensor_type.HasField("shape") else None
    return found


def resolve_shapes(
    model: ParsedModel, shapes: Shapes, consts: Collection[str], dims: Mapping[str, Dim]
) -> list[ShapeSet]:
    """Return the shape sets, exact ones first. Where both flags speak of an axis, each makes a set of its own."""
    sets = dict[str, ShapeSet]()
    for chosen in shape_sets(shapes):
        for shapes_lead in (True, False):
            found = resolve_set(model, chosen, consts, dims, shapes_lead)
            sets.setdefault(repr(sorted(found.form.items())), found)
    return sorted(sets.values(), key=lambda found: any(dim.low < dim.high for dim in found.dims.values()))


def resolve_set(
    model: ParsedModel,
    shapes: Mapping[str, Sequence[int | Dim | str]],
    consts: Collection[str],
    dims: Mapping[str, Dim],
    shapes_lead: bool = True,
) -> ShapeSet:
    """Return one set. An input without a shape takes what another's shape gives the dimension of the same name."""
    declared, found, lent = declared_axes(model, consts), ShapeSet(), dict[str, int | str]()
    given = shapes_by_input(model.graph, shapes, consts, model.name, dims)

    def own_name(name: str, taken: Collection[object]) -> str:
        # Names in files are unreliable, so this is a size of its own until an operator says otherwise.
        while name in taken:
            name += "'"
        return name

    def extents(name: str, axes: Sequence[Axis]) -> tuple[int | str, ...]:
        shape: list[int | str] = []
        for axis in axes:
            named, stated = axis.among(dims), given[name][axis.number] if name in given else None
            is_lent = name not in given and axis.name in lent and named != axis.place
            if named and not (shapes_lead and (name in given or is_lent)):
                extent = found.extent(own_name(axis.name if named != axis.place else named, shape), dims[named])
            elif isinstance(stated, Dim):
                extent = found.extent(axis.place if axis.name in (*found.dims, *dims) else axis.name, stated)
            elif isinstance(stated, str):
                extent = found.extent(stated, dims[stated])
            elif name in given:
                extent = given[name][axis.number]
            elif is_lent:
                extent = lent[axis.name]
                if isinstance(extent, str):
                    extent = found.extent(own_name(extent, shape), found.dims[extent])
            else:
                extent = axis.extent or 0
                found.missing += [axis] * (axis.extent is None)
            if name in given:
                lent.setdefault(axis.name, extent)
            shape.append(extent)
        return tuple(shape)

    for name in sorted(declared, key=lambda name: name not in given):
        axes = declared[name]
        if axes is None and name in given:
            axes = [Axis(name, number, len(given[name]), "", None) for number in range(len(given[name]))]
        if axes is not None and (name in given or any(not axis.extent or axis.among(dims) for axis in axes)):
            shape = extents(name, axes)
            if all(axis.input != name for axis in found.missing):
                found.shapes[name] = shape
    return found
