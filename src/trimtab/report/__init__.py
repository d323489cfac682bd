"""What is written about a run for people: the page, the model card and TensorBoard's events."""
