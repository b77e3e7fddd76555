"""Reading pages of the uniform layout from the disk level, for a model that now has several groups.

A model with both sliding and full layers has the uniform layout when its limit is within the sliding window,
and always had it in earlier releases. Such a page has every layer's KV of a span, so it holds any entry.
"""

from dataclasses import dataclass

from longreach_engine.cache.disk import DiskLevel
from longreach_engine.layout import KVLayout


@dataclass(frozen=True)
class UniformPages:
    disk: DiskLevel
    layout: KVLayout
    identity: str  # of the model
    uniform_identity: str  # and of the same model in the uniform layout
    ranks: int
    scale_bytes: int  # of a layer, where the scales of all layers follow the KV of all layers

    def scope(self, scope: bytes) -> bytes:
        return scope.replace(self.identity.encode(), self.uniform_identity.encode(), 1)

    def get(self, name: str, tokens: bytes, group: int, page_in_entry: int) -> memoryview | None:
        layout, own = self.layout, self.layout.attention[group]
        layers = sum(len(page) for each in layout.attention for page in each.layers_by_page)
        if not (stored := self.disk.get(name, tokens, self.ranks * layers * own.layer_bytes)):
            return None
        kv_bytes, page = own.layer_bytes - self.scale_bytes, bytearray()
        for rank in range(self.ranks):
            kv = stored[rank * layers * own.layer_bytes :]
            scales = kv[layers * kv_bytes :]
            for layer in own.layers_by_page[page_in_entry]:
                page += kv[layer * kv_bytes :][:kv_bytes]
                page += scales[layer * self.scale_bytes :][: self.scale_bytes]
            page += bytes((rank + 1) * layout.page_bytes - len(page))
        return memoryview(page)
