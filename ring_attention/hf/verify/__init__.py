"""Small copies of architectures, compared with and without a ring."""
