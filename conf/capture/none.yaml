activations: false
