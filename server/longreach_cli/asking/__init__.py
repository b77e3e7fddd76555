"""`longreach ask`: map-reduce question answering over more text than the model's window holds."""
