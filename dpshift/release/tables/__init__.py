"""A private classifier from a raw table: features, fitting, the model file and its test."""
