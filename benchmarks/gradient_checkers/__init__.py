"""Score gradient checkers on the same right and wrong gradients."""
