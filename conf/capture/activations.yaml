activations: true
