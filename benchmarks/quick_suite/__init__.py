"""Chooses the models of `huggingface_quick` by what the compiler does with them."""
