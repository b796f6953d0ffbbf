activations: true
weights: true
