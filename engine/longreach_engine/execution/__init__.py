"""From a plan to tokens: the batch, the forward pass and sampling."""
