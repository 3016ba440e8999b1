"""`luthier inspect`."""

from collections.abc import Mapping
from math import prod
from typing import Any

from luthier.cli import flags
from luthier.cli.matrix import show_matrix
from luthier.cli.output import counted, print_json, printable, show, show_dims, show_state, show_table, tensor_text
from luthier.library.sizes import class_dims
from luthier.options.paths import as_path


def inspect(library: flags.LibraryPath, as_json: flags.Json = False) -> None:
    """Show a library's tensors, variants and kernels."""
    from luthier.library.abi import numpy_dtype
    from luthier.library.reading import library_file
    from luthier.runtime import describe

    description = describe(as_path(library, "the library"))
    if as_json:
        print_json({"dims": [], "state": [], **description})
        return
    weights = f"{_size(description['weight_bytes'])} of weights"
    if "weights_file" in description:
        weights += f" in {printable(description['weights_file'])}"
    show(f"{printable(library)}: {description['platform']}, C prefix {description['prefix']}, {weights}\n")
    tensors = [
        (role, tensor["name"], _tensor(tensor)) for role in ("input", "output") for tensor in description[f"{role}s"]
    ]
    show_table(("tensor", "name", "type"), tensors)
    if states := description.get("state"):
        show()
        show_state({state["input"]: state["output"] for state in states})
        total = sum(prod(state["shape"]) * numpy_dtype(state["dtype"]).itemsize for state in states)
        show(f"a context's state takes up to {_size(total)}")
    if dims := description.get("dims"):
        show()
        show_dims(dims)
    has_known = any(variant["cores"] for variant in description["variants"])
    for variant in description["variants"]:
        name = printable(variant["name"]) + _purpose(variant, has_known)
        for plan in variant["plans"]:
            threads, arena = counted(variant["threads"], "thread"), _size(plan["arena_size"])
            if gpu := variant["gpu"]:
                memory = f"{_size(plan['gpu_memory_size'])} of working memory there and {arena} on the host"
                show(f"\nvariant {name}: planned for {_gpu(gpu)}, {memory}")
            else:
                show(f"\nvariant {name}: planned for {threads}, {arena} of working memory")
            if len(variant["plans"]) > 1:
                show(printable(f"for inputs {', '.join(map(_tensor, plan['inputs']))}"))
            if side := plan.get("side"):
                show(printable(f"where {side['switch']} is {str(side['value']).lower()}"))
            if "dims" in plan:
                show(printable(_size_class(plan)))
            if kept := plan.get("state"):
                in_place = sum(state.get("in_place", False) for state in kept)
                show(f"state: {in_place} in place, {len(kept) - in_place} in two buffers that take turns")
            rows = [
                (
                    "-" if kernel["task"] < 0 else kernel["task"],
                    kernel["name"],
                    kernel["summary"],
                    kernel["algorithm"] + " (on the host)" * bool(gpu and kernel["on_host"]),
                    f"{', '.join(kernel['layouts'][:-1])} -> {''.join(kernel['layouts'][-1:])}",
                )
                for kernel in plan["kernels"]
            ]
            show_table((">task", "layer", "kernel", "algorithm", "layouts"), rows)
    if "fleet" in description["notes"]:
        show()
        show_matrix(description["notes"]["fleet"])
    with library_file(as_path(library, "the library")) as file:
        if file.is_static:
            show("\na static library chooses its variant in the program that links it")
        else:
            show(f"\nthis machine would run {printable(description['selected'] or 'none of the variants')}")


def _purpose(variant: Mapping[str, Any], has_known: bool) -> str:
    if variant["cores"]:
        return f" (for {printable(variant['device'] or 'known cores')})"
    return " (portable, for any other device)" if has_known and not variant["gpu"] else ""


def _gpu(gpu: Mapping[str, Any]) -> str:
    limits = [f"work-groups of {gpu['most_threads']}", f"{gpu['shared_bytes'] >> 10} KiB of local memory"]
    limits += ["images"] * bool(gpu["image_extent"])
    return printable(f"a GPU ({gpu['api']}, family {gpu['family']}, {', '.join(limits)})")


def _tensor(tensor: Mapping[str, Any]) -> str:
    if "extents" in tensor:
        return f"{tensor['dtype']} [{', '.join(map(str, tensor['extents']))}]"
    text = tensor_text(tensor["dtype"], tensor["shape"])
    return f"{text} at most" if tensor.get("varying") else text


def _size_class(plan: Mapping[str, Any]) -> str:
    usual = ", ".join(f"{dim['name']}={dim['min']}..{dim['max']}@{dim['usual'][0]}" for dim in plan["dims"])
    product = " * ".join(class_dims(plan))
    return f"with {usual}" + (f", while {product} <= {plan['class_limit']}" if "class_limit" in plan else "")


def _size(count: int) -> str:
    return f"{count / 1e6:,.1f} MB" if count >= 1e5 else f"{count / 1e3:.1f} kB"
