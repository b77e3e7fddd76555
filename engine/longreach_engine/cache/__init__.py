"""Prefix caching: which page holds which prefix, and which page is evicted next.

This package deals in page ids and bytes. The KV tensors belong to the kernels.
"""
