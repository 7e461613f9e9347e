"""Plans a model's memory within a budget, and loads its weights by that plan."""
