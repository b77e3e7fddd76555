"""A quantized matrix for plain torch: held at about its stored size, and dequantized for each use."""

import torch
from torch import Tensor
from torch.nn import functional

from longreach_engine.kernels.quantized_weight import QuantizedWeight, Rows


class CompactWeight:
    """Codes of up to 4 bits take half a byte."""

    def __init__(self, weight: QuantizedWeight, dtype: torch.dtype, device: torch.device) -> None:
        weight = weight.copy_to(device)
        table, codes = torch.tensor(weight.code_type.table, dtype=torch.float32), weight.codes
        if len(table) <= 16 and codes.shape[1] % 2 == 0:  # then the table has a pair of values for each byte
            table, each_byte = functional.pad(table, (0, 16 - len(table))), torch.arange(256)
            table = torch.stack([table[each_byte & 15], table[each_byte >> 4]], 1)
            codes = codes[:, ::2] | codes[:, 1::2] << 4
        self._table, self._codes, self._dtype = table.to(device), codes, dtype
        self._scales, self._offsets = weight.scales, weight.offsets

    def __getitem__(self, rows: Rows) -> Tensor:
        weight = self._table[self._codes[rows].int()].flatten(1)
        self._scales.select(rows).apply(Tensor.mul_, weight)
        if self._offsets:
            self._offsets.select(rows).apply(Tensor.add_, weight)
        return weight.to(self._dtype)
