"""The engine's processes: the leader's entry point and its loop, and the follower ranks."""
