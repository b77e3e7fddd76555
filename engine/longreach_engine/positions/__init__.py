"""RoPE and RoPE scaling: a checkpoint's own, and the position rules, such as dynamic NTK, that go on top."""
