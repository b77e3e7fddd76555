"""Quantized checkpoints in transformers' layout, where several tensors make up one matrix.

    tensors    gathers each matrix's parts, and lists the matrix in their place
    gptq       GPTQ and AWQ: `qweight`, `qzeros`, `scales` and `g_idx`
    scaled     FP8, compressed-tensors, NVFP4 and MXFP4: codes, with scales by tensor, channel, group or block
    parts      what the readers share: checked access to a part, unpacking bits, and spreading scales
    scheme     `quantization_config`, and the refusal of other formats

One checkpoint can mix formats, so a matrix's own tensors say which it is in. The config only lists the
widths and group sizes that can occur.
"""
