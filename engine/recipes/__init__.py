"""One package for each built-in model, with its settings, recipe, translator, evaluator and `ModelSpec`."""
