"""The description of a virtual GPU, and the cards that can be asked for by name."""

import re
from dataclasses import dataclass
from typing import Literal, get_args

from diag.errors import InputError
from diag.units import GIB, MIB, parse_size, size

Workspace = Literal["none", "estimate", "limit"]

CONTEXT_BYTES = 600 * MIB  # docs/virtual-gpu.md says where this comes from
SMALLEST_CARD = 2 * GIB  # a smaller size is taken as a budget for arrays, with no context
MAX_COUNT = 16

# Usable MiB, which is less than the name on the box, and compute capability.
CARDS = {
    "M40": (11448, (5, 2)),
    "GTX 1080 Ti": (11178, (6, 1)),
    "P100": (16280, (6, 0)),
    "V100": (16160, (7, 0)),
    "V100 32GB": (32510, (7, 0)),
    "T4": (15109, (7, 5)),
    "RTX 2080 Ti": (11019, (7, 5)),
    "A10": (22731, (8, 6)),
    "RTX 3090": (24268, (8, 6)),
    "A100": (40536, (8, 0)),
    "A100 80GB": (81251, (8, 0)),
}


@dataclass(frozen=True)
class VirtualGpu:
    """Pass it as `virtual_gpu=` to give a trial the same cards."""

    name: str
    capacity_bytes: int
    count: int
    context_bytes: int
    workspace: Workspace
    capability: tuple[int, int]

    def __repr__(self) -> str:
        cards = f"{self.count} virtual GPUs" if self.count > 1 else "a virtual GPU"
        return f"{cards} ({self.name}{', ' * bool(self.name)}{size(self.capacity_bytes)})"


def _key(name: str) -> str:
    return re.sub(r"nvidia|tesla|geforce|gtx|rtx|[\s_-]", "", name.lower()).replace("gib", "gb")


def describe(
    card: "str | int | VirtualGpu",
    count: int = 1,
    context: str | int | None = None,
    workspace: Workspace = "estimate",
) -> VirtualGpu:
    if isinstance(card, VirtualGpu):
        return card
    if not isinstance(count, int) or not 1 <= count <= MAX_COUNT:
        raise InputError(f"count must be a whole number from 1 to {MAX_COUNT}, not {count!r}")
    if workspace not in get_args(Workspace):
        raise InputError(f"workspace must be 'none', 'estimate' or 'limit', not {workspace!r}")
    name = next((name for name in CARDS if _key(name) == _key(str(card))), "")
    try:
        capacity = CARDS[name][0] * MIB if name else parse_size(card)
    except InputError:
        known = ", ".join(CARDS)
        raise InputError(f"{card!r} is neither a size such as 12GiB nor one of: {known}") from None
    if capacity < MIB:
        raise InputError(f"{card!r} is only {size(capacity)}: give a unit, as in 12GiB")
    if context is None:
        context_bytes = CONTEXT_BYTES if capacity >= SMALLEST_CARD else 0
    else:
        context_bytes = parse_size(context) if context else 0
    if context_bytes >= capacity:
        raise InputError(f"a context of {size(context_bytes)} leaves nothing of {size(capacity)}")
    capability = CARDS[name or "V100"][1]
    return VirtualGpu(name, capacity, count, context_bytes, workspace, capability)
