"""A quantized matrix for plain torch: held at about its stored size, and dequantized for each use."""

import torch
from torch import Tensor
from torch.nn import functional

from longreach_engine.kernels.quantized_weight import GroupValues, QuantizedWeight, Rows


class CompactWeight:
    """Codes of up to 4 bits take half a byte. It shares no memory with a checkpoint's file."""

    def __init__(self, weight: QuantizedWeight, dtype: torch.dtype, device: torch.device) -> None:
        def keep(tensor: Tensor) -> Tensor:
            return tensor.to(device, copy=True, memory_format=torch.contiguous_format)

        def keep_levels(values: GroupValues) -> GroupValues:
            return GroupValues(tuple(map(keep, values.levels)))

        table, codes = torch.tensor(weight.code_type.table, dtype=torch.float32), weight.codes
        if len(table) <= 16 and codes.shape[1] % 2 == 0:  # then the table has a pair of values for each byte
            table, each_byte = functional.pad(table, (0, 16 - len(table))), torch.arange(256)
            table = torch.stack([table[each_byte & 15], table[each_byte >> 4]], 1)
            codes = codes[:, ::2] | codes[:, 1::2] << 4
        self._table, self._codes, self._dtype = keep(table), keep(codes), dtype
        self._scales = keep_levels(weight.scales)
        self._offsets = weight.offsets and keep_levels(weight.offsets)

    def __getitem__(self, rows: Rows) -> Tensor:
        weight = self._table[self._codes[rows].int()].flatten(1)
        self._scales.select(rows).apply(Tensor.mul_, weight)
        if self._offsets:
            self._offsets.select(rows).apply(Tensor.add_, weight)
        return weight.to(self._dtype)
