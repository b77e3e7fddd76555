"""The operations that a model is made of: one interface, and a backend for each kind of device."""
