"""The rotary position embedding (RoPE), in the half-split (NeoX) layout."""

from longreach_engine.kernels.cpu.compiler import routine
from longreach_engine.kernels.cpu.instructions import LANES
from longreach_engine.kernels.cpu.vectors import Pointer, load, store


@routine
def apply_rope(head: Pointer, cos: Pointer, sin: Pointer, half: int) -> None:
    """Rotate each (head[i], head[half + i]) by its angle, in place."""
    vectorized = half - half % LANES
    for i in range(0, vectorized, LANES):
        x, y = load(head + i), load(head + (half + i))
        cosines, sines = load(cos + i), load(sin + i)
        store(head + i, x * cosines - y * sines)
        store(head + (half + i), y * cosines + x * sines)
    for i in range(vectorized, half):
        first, second = head[i], head[half + i]
        head[i] = first * cos[i] - second * sin[i]
        head[half + i] = second * cos[i] + first * sin[i]
