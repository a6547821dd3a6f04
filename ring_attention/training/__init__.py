"""The small trainer behind `ring-attention train`, with its text and its checkpoints."""
