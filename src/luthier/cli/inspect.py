"""`luthier inspect`."""

from collections.abc import Mapping
from typing import Any

from luthier.api.paths import as_path
from luthier.cli import flags
from luthier.cli.output import counted, print_json, printable, show, show_table, tensor_text


def inspect(library: flags.LibraryPath, as_json: flags.Json = False) -> None:
    """Show a library's tensors, variants and kernels."""
    from luthier.runtime import describe

    description = describe(as_path(library, "the library"))
    if as_json:
        print_json(description)
        return
    weights = _size(description["weight_bytes"])
    show(f"{printable(library)}: {description['platform']}, C prefix {description['prefix']}, {weights} of weights\n")
    tensors = [(role, each["name"], _tensor(each)) for role in ("input", "output") for each in description[f"{role}s"]]
    show_table(("tensor", "name", "type"), tensors)
    for variant in description["variants"]:
        for plan in variant["plans"]:
            threads, arena = counted(variant["threads"], "thread"), _size(plan["arena_size"])
            show(f"\nvariant {variant['name']}: planned for {threads}, {arena} of working memory")
            if len(variant["plans"]) > 1:
                show(f"for inputs {', '.join(map(_tensor, plan['inputs']))}")
            rows = [
                (
                    "-" if kernel["task"] < 0 else kernel["task"],
                    kernel["name"],
                    kernel["summary"],
                    kernel["algorithm"],
                    f"{', '.join(kernel['layouts'][:-1])} -> {kernel['layouts'][-1]}",
                )
                for kernel in plan["kernels"]
            ]
            show_table((">task", "layer", "kernel", "algorithm", "layouts"), rows)
    show(f"\nthis machine would run {description['selected'] or 'none of the variants'}")


def _tensor(tensor: Mapping[str, Any]) -> str:
    text = tensor_text(tensor["dtype"], tensor["shape"])
    return f"{text} at most" if tensor.get("varying") else text


def _size(count: int) -> str:
    return f"{count / 1e6:,.1f} MB" if count >= 1e5 else f"{count / 1e3:.1f} kB"
