"""`python -m ring_attention`, which is how torchrun starts the command line."""

from ring_attention.cli import main

if __name__ == "__main__":
    main()
