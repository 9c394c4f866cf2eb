"""Write a model in another form, a tensor at a time, without loading it."""
