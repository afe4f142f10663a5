"""The operators again, each with a backward pass derived by hand: the lesson and the engine.

Notation: for a loss L, `dx` is ∂L/∂x and has the shape of x. A backward pass takes the gradient
of its function's output and returns the gradient of each array that went in.
"""
