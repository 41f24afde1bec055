"""One module for each command, named after it. They import little until they run, to keep `--help` quick."""
