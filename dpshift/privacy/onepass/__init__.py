"""Per-example gradient norms and their weighted sum, from one backward pass."""
