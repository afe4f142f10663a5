"""Time and memory beside PyTorch. Run `make bench`."""
