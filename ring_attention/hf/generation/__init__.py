"""`generate()`: its options, its loop and its cache."""
