"""One module for each method, and the table that names them."""
