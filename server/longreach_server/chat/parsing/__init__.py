"""Output parsers: a reply's text becomes events as it is generated, the same however the text is split."""
