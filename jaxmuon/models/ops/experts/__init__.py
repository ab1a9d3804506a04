"""The experts' products, and the exchange of their tokens."""
