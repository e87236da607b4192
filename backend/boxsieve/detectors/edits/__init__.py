"""Graph edits. Each returns a model and leaves its argument as it was. `order.py` applies them."""
