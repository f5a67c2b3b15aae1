"""A model is an embedding, a backbone and a head. Tensors are batch first."""
