"""`generate()`: its options, its loop, the model's passes and its cache."""
