"""Drafters, which guess the tokens that a row will draw next. A guess stands only if the model draws it too."""
