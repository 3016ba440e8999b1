"""Puts the weights and description.json into a library.

Compilers and linkers each hold a copy or two of what they include. So where it can, the object only reserves room for
the weights, and they are written into the linked file.
"""

from pathlib import Path

from luthier.errors import ToolchainError
from luthier.library import abi
from luthier.library.reading import library_file
from luthier.library.sections import COFF_NOTES, ELF_NOTES
from luthier.library.weights_file import Weights, stored_pieces


def embedding_assembly(platform: str, reserved: int = 0) -> str:
    """Return the assembly that defines luthier_weights_file and luthier_description_file.

    The weights are those of weights.bin, unless some bytes are `reserved` for them, which needs ELF.
    """
    if platform.endswith("windows"):
        weights, notes = '"dr"', f'{COFF_NOTES},"dr"'
    else:
        weights, notes = f'"{"al" if platform.startswith("x86") else "a"}",%progbits', f'{ELF_NOTES},"a",%note'
    start, content = weights, '.incbin "weights.bin"'
    if reserved:
        # A part without contents costs the tools no memory. Since one with contents follows, the file has room.
        start = weights.replace("%progbits", "%nobits")
        content = f".zero {reserved}\n.section {abi.WEIGHTS_SECTION},{weights},unique,1"
    # The weights have whole pages to themselves, since the runtime releases them, and spare bytes after them as the
    # arena has. Their section is a large one, which the linker keeps from between the code and the data that it
    # addresses. The description is a note, so that it can be read from a library for another platform.
    return f"""\
.pushsection {abi.WEIGHTS_SECTION},{start}
.balign 4096
luthier_weights_file: {content}
.zero 256
.balign 4096
.section {notes}
.balign 4
.long {len(abi.NOTE_OWNER) + 1}, 4, {abi.VERSION_NOTE}
.asciz "{abi.NOTE_OWNER}"
.balign 4
.long {abi.FORMAT_VERSION}
.long {len(abi.NOTE_OWNER) + 1}, 1f - luthier_description_file, {abi.DESCRIPTION_NOTE}
.asciz "{abi.NOTE_OWNER}"
.balign 4
luthier_description_file: .incbin "description.json"
.byte 0
1: .balign 4
.popsection
"""


def fill_weights(path: Path, weights: Weights) -> None:
    """Write the weights into the room that a linked library has for them."""
    with library_file(path) as library:
        start, size = library.weights_span
    if size < sum(weight.nbytes for weight in weights):
        raise ToolchainError("the linker left no room for the weights", "report this as a bug in Luthier")
    with path.open("r+b") as file:
        file.seek(start)
        file.writelines(piece.data for piece in stored_pieces(weights))
