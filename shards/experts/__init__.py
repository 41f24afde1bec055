"""The experts of a mixture, a few at a time: running them, solving them and probing them."""
